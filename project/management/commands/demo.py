import secrets
import threading
from argparse import ArgumentParser
from datetime import time

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, call_command

from project.traffic import generate_traffic
from ra_django.models import MaintenanceWindow, OverloadGuard, RateLimit

OPERATOR_USERNAME = "operator"
# The fields of each example RateLimit, by its name.
EXAMPLE_LIMITS: dict[str, dict[str, str | bool]] = {
    "Search": {"paths": "/api/search/", "rate": "5/10s, 60/m"},
    "Orders API": {
        "paths": "/api/orders/<id>/",
        "rate": "10/m",
        "key": "header:x-api-key",
        "address_rate": "30/m",
        "retry_after_form": "date",
    },
    "Login": {"rate": "5/15m", "key": "account", "address_rate": "30/15m"},
    "Scanners": {"paths": "/old/*", "rate": "5/m", "counts": "failures", "penalty": "30s, 2m, 10m"},
    "AI crawlers": {
        "rate": "10/m",
        "key": "all",
        "when": "header:user-agent: *GPTBot*, *CCBot*",
        "unless": "signed_in",
    },
    "Paid API": {
        "paths": "/api/paid/*",
        "key": "header:x-api-key",
        "counts": "successes",
        "rate": "20/month",
        "plans": "Pro: 500/month",
        "costs": "/api/paid/export/ = 5",
        "address_rate": "1000/m",
    },
    "Report capacity": {"paths": "/reports/", "rate": "8/10s", "key": "all"},
    "Exports": {"paths": "/export/", "rate": "4/m", "observe_only": True},
}


def create_example_rules() -> None:
    for name, fields in EXAMPLE_LIMITS.items():
        RateLimit.objects.get_or_create(name=name, defaults=fields)
    OverloadGuard.objects.get_or_create(
        name="Browsing", defaults={"paths": "/shop/browse/", "at_once": 2}
    )
    MaintenanceWindow.objects.get_or_create(
        name="Nightly backup",
        defaults={
            "repeat_from": time(hour=3),
            "repeat_until": time(hour=3, minute=15),
            "time_zone": "Europe/Berlin",
            "read_only": True,
            "message": "We are taking a backup.",
        },
    )


class Command(BaseCommand):
    help = "Set up the demo, keeping whatever is already there, and serve it on loopback."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--port", type=int, default=8000)
        parser.add_argument("--traffic", action="store_true", help="Send ten minutes of requests.")

    def handle(self, *args: str, port: int, traffic: bool, **options: object) -> None:
        call_command("migrate", verbosity=0)
        password_file = settings.DATA_DIR / "password"
        is_first_run = not User.objects.filter(username=OPERATOR_USERNAME).exists()
        if is_first_run:
            password_file.write_text(secrets.token_urlsafe(12))
            User.objects.create_superuser(OPERATOR_USERNAME, password=password_file.read_text())
            create_example_rules()
        self.stdout.write(
            f"Demo:      http://127.0.0.1:{port}/\n"
            f"Dashboard: http://127.0.0.1:{port}/admin/ra_django/throttledrequest/\n"
            f"Sign in:   {OPERATOR_USERNAME} / {password_file.read_text()}"
        )
        self.stdout.flush()
        if traffic:
            threading.Thread(target=generate_traffic, kwargs={"port": port}, daemon=True).start()
        call_command("runserver", f"127.0.0.1:{port}", use_reloader=False)
