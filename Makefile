PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
RUN := $(VENV)/bin/python
# The number of test processes. JOBS=0 runs the tests in pytest's own process, as --pdb needs.
JOBS ?= auto
UWSGI_VERSION := 2.0.31

.PHONY: demo test test-servers server-dependencies lint drill bench messages

# TRAFFIC=1 also sends ten minutes of requests, to fill the dashboard.
demo: $(VENV)/.runtime-installed
	$(RUN) manage.py demo --port $(PORT) $(if $(TRAFFIC),--traffic)

test: $(VENV)/.dev-installed
	$(RUN) -m pytest -m "not servers" --numprocesses=$(JOBS) $(ARGS)

# mysqlclient and uWSGI are compiled from source, and MySQL needs micromamba. If one cannot be
# installed, its tests are skipped.
test-servers: $(VENV)/.dev-installed
	-$(MAKE) --no-print-directory --keep-going server-dependencies
	$(RUN) -m pytest -m servers --numprocesses=$(JOBS) $(ARGS)

server-dependencies: $(VENV)/.mysqlclient-installed $(VENV)/.uwsgi-installed $(VENV)/.mysql-installed

lint: $(VENV)/.dev-installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache
	$(RUN) manage.py makemigrations --check --dry-run

drill: $(VENV)/.dev-installed
	$(RUN) -m bench.drill

bench: $(VENV)/.dev-installed $(VENV)/.uwsgi-installed
	$(RUN) -m pip install --quiet -r bench/requirements.txt
	$(RUN) -m bench.per_request
	$(RUN) -m bench.breakdown
	$(RUN) -m bench.large_requests
	$(RUN) -m bench.login_limits
	$(RUN) -m bench.python_api
	$(RUN) -m bench.throughput
	$(RUN) -m bench.retry_storms
	$(RUN) -m bench.overload
	$(RUN) -m bench.asgi_overload
	$(RUN) -m bench.admin_pages

messages: $(VENV)/.dev-installed
	cd ra_django && $(abspath $(RUN)) -m django makemessages --all --no-location --no-obsolete
	cd ra_django && $(abspath $(RUN)) -m django compilemessages

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 is required. Try: make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime-installed: requirements.txt | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --quiet -r requirements.txt
	touch $@

$(VENV)/.dev-installed: requirements.txt requirements-dev.txt | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/.mysqlclient-installed: | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --quiet mysqlclient
	touch $@

# Debian has only MariaDB.
$(VENV)/.mysql-installed: | $(VENV)/pyvenv.cfg
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/mysql --channel conda-forge mysql-server=8.4
	touch $@

# uWSGI's executable links against libpython, which not every Python ships. Its source has a second
# setup script, which builds the same server as the extension module pyuwsgi.
$(VENV)/.uwsgi-installed: | $(VENV)/pyvenv.cfg
	$(RUN) -m pip download --quiet --no-deps --no-binary uwsgi --dest $(VENV)/src uwsgi==$(UWSGI_VERSION)
	tar -xf $(VENV)/src/uwsgi-$(UWSGI_VERSION).tar.gz -C $(VENV)/src
	cd $(VENV)/src/uwsgi-$(UWSGI_VERSION) && cp setup.pyuwsgi.py setup.py
	$(RUN) -m pip install --quiet $(abspath $(VENV))/src/uwsgi-$(UWSGI_VERSION)
	touch $@
