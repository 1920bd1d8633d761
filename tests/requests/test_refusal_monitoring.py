"""Monitoring refusals through ThrottledRequest rows, the signal and logging."""

import logging

import pytest
from django.core import serializers

from ra_django.models import ThrottledRequest
from ra_django.signals import request_refused
from tests.harness.in_process import create_rate_limit, create_window, get_refusal_count


def test_refusals_do_not_email_admins_but_view_exceptions_do(
    send_request, settings, mailoutbox, caplog
):
    settings.ADMINS = ["ops@example.com"]
    create_window(paths="/a/")
    assert send_request.repeat(20) == [503] * 20
    assert not mailoutbox
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    with pytest.raises(RuntimeError):
        send_request("/crash/")
    assert len(mailoutbox) == 1


def test_event_stores_no_secret_from_url_or_headers(send_request):
    create_rate_limit("1/h", key="header:X-Key")
    headers = {"X-Key": "SECRET", "Cookie": "a=SECRET"}
    send_request.repeat(2, "/reset/SECRET/?token=SECRET", headers=headers)
    assert ThrottledRequest.objects.get().endpoint == "/reset/<token>/"
    assert "SECRET" not in serializers.serialize("json", ThrottledRequest.objects.all())


def test_event_is_kept_after_its_rule_is_deleted(send_request):
    limit = create_rate_limit("5/m, 1/h")
    send_request.repeat(4)
    limit.delete()
    event = ThrottledRequest.objects.get()
    assert event.rule == "limit"
    assert event.rate == "1/h"
    assert event.count == 3
    assert event.retry_after == 3600
    assert get_refusal_count() == 3


def test_signal_reaches_other_receivers_when_one_raises(send_request, caplog):
    signals = []

    def raise_error(**kwargs):
        raise RuntimeError

    def record_signal(request, refusal, **kwargs):
        signals.append(
            {
                "path": request.path,
                "status": refusal.status,
                "rule": refusal.rule,
                "row_count": ThrottledRequest.objects.count(),
            }
        )

    request_refused.connect(raise_error)
    request_refused.connect(record_signal)
    create_window()
    statuses = send_request.repeat(3)
    request_refused.disconnect(raise_error)
    request_refused.disconnect(record_signal)

    assert statuses == [503] * 3
    assert signals == [{"path": "/a/", "status": 503, "rule": "window", "row_count": 1}] * 3
    (log_record,) = caplog.records
    assert log_record.levelname == "WARNING"
    assert log_record.trouble == "receiver"
