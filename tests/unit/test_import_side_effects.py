"""What import-linter cannot check: indirect imports of Django, and effects on the process."""

import subprocess
import sys

from tests.harness.sites import ROOT

DECIDE_WITHOUT_DJANGO_SCRIPT = """
import sys

from ra_django.engine.policy import decide
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.options import Options
from ra_django.rules.ruleset import MatchedRules, RuleSet
from ra_django.rules.schema import RuleRows, WindowRow

rule_set = RuleSet(Options(), RuleRows(windows=[WindowRow(ends_at=1300, spread=0)]))
decision = decide(MatchedRules(rule_set, rule_set.windows), ClientIdentity(), store=None, now=1000)
assert decision.refusal.status == 503
assert decision.refusal.retry_after == 300
assert "django.conf" not in sys.modules
assert "django.db" not in sys.modules
assert "django.http" not in sys.modules
"""

LOAD_APP_SCRIPT = """
import atexit
import os
import sys
import threading

import django
from django.conf import settings


def forbid_calls_from_app(register_hook):
    def check_caller_and_register(*args, **kwargs):
        caller_module = sys._getframe(1).f_globals["__name__"]
        assert not caller_module.startswith("ra_django")
        return register_hook(*args, **kwargs)

    return check_caller_and_register


atexit.register = forbid_calls_from_app(atexit.register)
os.register_at_fork = forbid_calls_from_app(os.register_at_fork)
settings.configure(INSTALLED_APPS=["ra_django"])
django.setup()
import ra_django.middleware

assert threading.active_count() == 1
"""


def run_in_new_interpreter(script):
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env={}, check=True, timeout=60)


def test_the_policy_needs_no_settings_request_or_model():
    run_in_new_interpreter(DECIDE_WITHOUT_DJANGO_SCRIPT)


def test_loading_the_app_registers_no_hook_and_starts_no_thread():
    run_in_new_interpreter(LOAD_APP_SCRIPT)
