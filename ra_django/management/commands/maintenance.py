import json
import time
from argparse import ArgumentParser
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from django.conf import settings
from django.core.management import CommandError

from ra_django.management.base import OperatorCommand, add_django_options, parse_duration_argument
from ra_django.management.window_reports import build_window_report, format_window_status
from ra_django.management.window_repository import WindowRepository
from ra_django.models import MaintenanceWindow
from ra_django.models.windows import MANUAL_WINDOW_NAME
from ra_django.rules.compiled import BYPASS_PATH, RuleState
from ra_django.rules.durations import describe_duration
from ra_django.runtime.draining import DRAINING_REQUESTS
from ra_django.runtime.factory import get_runtime

# After this long, every worker has the window and has registered the requests that it would refuse.
PROPAGATION_SECONDS = 1.5
# Hosts that share only the database receive rules a second later.
DATABASE_PROPAGATION_SECONDS = 2.5
DRAIN_POLL_INTERVAL = 0.1


def _find_window(windows: list[MaintenanceWindow], name: str, *, create: bool) -> MaintenanceWindow:
    """Return the window named `name`, preferring the exact case, or else a new, unsaved one."""
    matches = [window for window in windows if window.name.casefold() == name.casefold()]
    if matches:
        return next((window for window in matches if window.name == name), matches[0])
    if create or name == MANUAL_WINDOW_NAME:
        return MaintenanceWindow(name=name, enabled=False)
    known_names = ", ".join(f'"{window}"' for window in windows) or "none"
    raise CommandError(f'No window is named "{name}". There are: {known_names}.')


def _build_history_message(action: str, options: Mapping[str, Any]) -> str:
    message = f"manage.py maintenance {action}"
    if options.get("hold"):
        message += " --hold"
    if options.get("read_only"):
        message += " --read-only"
    if options.get("seconds"):
        message += f" ({describe_duration(options['seconds'])})"
    return message


class Command(OperatorCommand):
    help = "Start, extend, end or show maintenance. Works while the database is down."

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="action", required=True)
        on_parser = subparsers.add_parser("on", help="Close the site now.")
        on_parser.add_argument(
            "--for", dest="seconds", type=parse_duration_argument, metavar="30m", help="How long."
        )
        on_parser.add_argument("--hold", action="store_true", help="Stay closed past the estimate.")
        on_parser.add_argument("--read-only", action="store_true", help="Refuse only changes.")
        on_parser.add_argument("--message", help="Plain text for visitors.")
        on_parser.add_argument(
            "--drain",
            type=parse_duration_argument,
            metavar="60s",
            help="Wait this long for requests to finish.",
        )
        extend_parser = subparsers.add_parser("extend", help="Move the end later.")
        extend_parser.add_argument("seconds", type=parse_duration_argument, metavar="30m")
        off_parser = subparsers.add_parser("off", help="End a window.")
        off_parser.add_argument("--all", action="store_true", help="End every active window.")
        link_parser = subparsers.add_parser("link", help="Print a link that gets through a window.")
        for subparser in (on_parser, extend_parser, off_parser, link_parser):
            subparser.add_argument(
                "--name", default=MANUAL_WINDOW_NAME, help="The window; by default, manual."
            )
        status_parser = subparsers.add_parser("status", help="List the windows.")
        status_parser.add_argument("--json", action="store_true")
        add_django_options(subparsers.choices.values())

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        repository = WindowRepository(get_runtime())
        windows = repository.load_windows()
        if action == "status":
            self._print_status(repository, windows, as_json=options["json"])
            return
        window = _find_window(windows, options["name"].strip(), create=action == "on")
        if action == "link":
            self._print_bypass_link(repository, window)
            return

        lines = []
        changed_windows = [window]
        if action == "on":
            if window.get_state().is_active_or_scheduled:
                lines.append(f"Before: {format_window_status(window)}")
            window.start_now(
                options["seconds"],
                hold=options["hold"],
                read_only=options["read_only"],
                message=options["message"],
            )
            window.clean_fields()
        elif action == "extend":
            window.extend_by(options["seconds"])
        else:
            selected_windows = windows if options["all"] else [window]
            changed_windows = [selected for selected in selected_windows if selected.is_active]
            for active_window in changed_windows:
                active_window.end_now()
        repository.save_windows(
            changed_windows, history_message=_build_history_message(action, options)
        )

        lines.extend(map(format_window_status, changed_windows))
        if not changed_windows:
            lines.append(f'"{window}" was not active.')
        if action == "off":
            lines.extend(
                f"Still holding: {format_window_status(other)} `off --all` ends it."
                for other in windows
                if other.is_active
            )
        lines.append(repository.describe_storage_status())
        self.stdout.write("\n".join(lines))
        if options.get("drain"):
            self._wait_for_drain(repository, window, timeout=options["drain"])

    def _wait_for_drain(
        self, repository: WindowRepository, window: MaintenanceWindow, *, timeout: int
    ) -> None:
        """Wait until no request that `window` would refuse is in flight, or raise CommandError."""
        store = repository.runtime.stores.find_counting_store()
        started_at = time.monotonic()
        if store.kind != "database" or repository.runtime.publisher.store.is_blocking:
            propagated_at = started_at + PROPAGATION_SECONDS
        else:
            propagated_at = started_at + DATABASE_PROPAGATION_SECONDS
        deadline = max(propagated_at, started_at + timeout)
        if not repository.has_workers():
            self.stdout.write(
                f"No worker has used {repository.describe_store()}. Is the site running here?"
            )
        self.stdout.write("Waiting for every worker to have the window.")
        reported_count = 0
        while True:
            self.stdout.flush()
            now = time.monotonic()
            inflight_count = DRAINING_REQUESTS.count_leases(store)
            if not window.is_active:
                raise CommandError(
                    "The window ended while draining, so the site is open. Use --hold."
                )
            if not store.is_healthy:
                raise CommandError(
                    "The store is failing, so other hosts cannot be heard. The site stays closed."
                )
            if now >= propagated_at and not inflight_count:
                self.stdout.write(f"Drained after {now - started_at:.1f} s.")
                return
            if now >= deadline:
                raise CommandError(
                    f"Still in progress after {timeout} s: {inflight_count}. The site stays closed."
                )
            if inflight_count and inflight_count != reported_count:
                self.stdout.write(f"Requests still in progress: {inflight_count}.")
                reported_count = inflight_count
            time.sleep(DRAIN_POLL_INTERVAL)

    def _print_bypass_link(self, repository: WindowRepository, window: MaintenanceWindow) -> None:
        if not window.get_state().is_active_or_scheduled:
            raise CommandError(f'"{window}" is not active or scheduled, so it needs no link.')
        if not window.bypass_nonce:
            window.rotate_bypass_nonce()
            repository.save_windows([window], history_message="manage.py maintenance link")
        script_prefix = (settings.FORCE_SCRIPT_NAME or "").rstrip("/")
        self.stdout.write(script_prefix + BYPASS_PATH + window.compile_rule().bypass_token)
        # On stderr, so that stdout holds only the link; `str` disables the error colour.
        self.stderr.write(f'Open that path on the site to get through "{window}".', style_func=str)

    def _print_status(
        self, repository: WindowRepository, windows: list[MaintenanceWindow], *, as_json: bool
    ) -> None:
        is_active = any(window.is_active for window in windows)
        if as_json:
            status = {
                "active": is_active,
                "windows": [asdict(build_window_report(window)) for window in windows],
                "store": repository.describe_store(),
                "counts": repository.runtime.stores.find_counting_store().kind,
                "database": not repository.database_error,
            }
            self.stdout.write(json.dumps(status, indent=2))
            return
        self.stdout.write("Maintenance is on." if is_active else "Maintenance is off.")
        for window in windows:
            if window.get_state() not in (RuleState.OFF, RuleState.ENDED):
                self.stdout.write(format_window_status(window))
        self.stdout.write(repository.describe_storage_status())
