"""The code in docs/recipes.md works as printed."""

import json
from pathlib import Path

import pytest
from asgiref.sync import async_to_sync
from asgiref.testing import ApplicationCommunicator
from celery.exceptions import Retry
from django.contrib.auth.models import Group
from django.urls import path

from tests.harness.in_process import (
    RequestSender,
    create_rate_limit,
    create_token_headers,
    create_window,
)
from tests.site.views import TokenApi

pytestmark = pytest.mark.usefixtures("db", "clock")

RECIPES_FILE = Path(__file__).parents[2] / "docs/recipes.md"


def run_recipe(heading):
    """Execute the first Python block under `heading` and return its global namespace."""
    section = RECIPES_FILE.read_text().partition(f"## {heading}")[2]
    source = section.split("```python")[1].partition("```")[0]
    namespace = {"__name__": "recipe"}
    exec(source, namespace)
    return namespace


def test_drf_plans_recipe_gives_group_members_higher_quota(django_user_model, set_urlpatterns):
    def count_allowed_exports(user):
        headers = create_token_headers(user)
        return RequestSender("wsgi").repeat(20, "/api/export/all/", headers=headers).count(200)

    set_urlpatterns(path("api/export/all/", TokenApi.as_view()))
    run_recipe("Plans for DRF tokens")
    free_user = django_user_model.objects.create_user("free")
    paying_user = django_user_model.objects.create_user("paying")
    paying_user.groups.add(Group.objects.get())
    assert count_allowed_exports(free_user) == 1
    assert count_allowed_exports(paying_user) == 10


def test_sms_recipe_refuses_second_message_within_a_minute():
    create_rate_limit("1/m, 5/d", name="SMS", key="code")
    send_code = run_recipe("SMS sends")["send_code"]
    sent_messages = []
    assert send_code("+15555550100", sent_messages.append) == "Sent."
    assert send_code("+15555550100", sent_messages.append) == "Try again in 60 seconds."
    assert len(sent_messages) == 1


def test_celery_recipe_retries_task_during_maintenance():
    task = run_recipe("Pause a Celery task")["send_invoices"]
    assert task() == "sent"
    create_window()
    with pytest.raises(Retry):
        task()


@pytest.mark.django_db(transaction=True)
def test_channels_recipe_closes_new_connections_during_maintenance():
    application = run_recipe("Refuse new Channels")["Chat"].as_asgi()

    @async_to_sync
    async def connect_and_disconnect():
        """Return the ASGI messages that the consumer sent, as JSON."""
        communicator = ApplicationCommunicator(application, {"type": "websocket", "path": "/"})
        await communicator.send_input({"type": "websocket.connect"})
        await communicator.send_input({"type": "websocket.disconnect", "code": 1000})
        await communicator.wait()
        queue = communicator.output_queue
        return json.dumps([queue.get_nowait() for _ in range(queue.qsize())])

    assert "close" not in connect_and_disconnect()
    create_window()
    assert '"code": 4503' in connect_and_disconnect()
