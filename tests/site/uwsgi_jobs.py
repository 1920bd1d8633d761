"""A uWSGI application in which GET /mule/ or /spooler/ runs a job in that process."""

import json
from pathlib import Path

import uwsgi
from django.conf import settings

from tests.site.wsgi_with_warm_up import application as django_application


def run_job(_message):
    """Write what the public API returns in this process to the file JOB_RESULT_PATH."""
    from ra_django import limits, maintenance

    result = {
        "allowed": [limits.take("SMS", "ann").allowed for _ in range(5)],
        "is_in_maintenance": maintenance.current() is not None,
    }
    temporary_path = Path(f"{settings.JOB_RESULT_PATH}.tmp")
    temporary_path.write_text(json.dumps(result))
    temporary_path.rename(settings.JOB_RESULT_PATH)
    return uwsgi.SPOOL_OK


def application(environ, start_response):
    match environ["PATH_INFO"]:
        case "/mule/":
            uwsgi.mule_msg(b"run")
        case "/spooler/":
            uwsgi.spool({b"job": b"run"})
    return django_application(environ, start_response)


uwsgi.mule_msg_hook = run_job
uwsgi.spooler = run_job
