import shlex
import time
from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError
from django.db import transaction

from ra_django.distribution import loader
from ra_django.distribution.poller import compile_rule_set
from ra_django.distribution.snapshot import HistoryEntry
from ra_django.events.recorder import WRITE_INTERVAL
from ra_django.management.base import OperatorCommand, add_django_options, format_table
from ra_django.models import Checkpoint, RateLimit
from ra_django.moments import microseconds_now
from ra_django.presentation import client_usage
from ra_django.presentation.client_lookup import ClientProfile
from ra_django.presentation.descriptions import describe_refusal_cause
from ra_django.runtime.factory import get_runtime
from ra_django.runtime.runtime import Runtime
from ra_django.tasks import DATABASE_TIMEOUT

LOG_WRITE_MARGIN_SECONDS = 0.3


def _set_limit_enabled(name: str, *, enabled: bool) -> RateLimit:
    limits = RateLimit.objects.using_primary()
    with transaction.atomic(limits.db):
        Checkpoint.acquire_write_lock(limits.db)
        limit = limits.filter(name=name).first() or limits.filter(name__iexact=name).first()
        if limit is None:
            raise CommandError(f'No limit is named "{name}". `limits list` shows them.')
        if limit.enabled != enabled:
            limit.enabled = enabled
            limit.save(update_fields=["enabled"])
            command_line = f"manage.py limits {'on' if enabled else 'off'}"
            loader.save_history(limit, [HistoryEntry(microseconds_now(), command_line)])
    return limit


class Command(OperatorCommand):
    help = "List the rate limits, switch one on or off, or unblock a client."

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="action", required=True)
        subparsers.add_parser("list", help="Show every limit and its state.")
        for action in ("on", "off"):
            switch_parser = subparsers.add_parser(action, help=f"Switch a limit {action}.")
            switch_parser.add_argument("name")
        unblock_parser = subparsers.add_parser("unblock", help="Give a client its allowances back.")
        unblock_parser.add_argument(
            "client", help="An address, a network, a username, a key or a host."
        )
        add_django_options(subparsers.choices.values())

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        runtime = get_runtime()
        if action == "list":
            self._list_limits(runtime)
        elif action == "unblock":
            self._unblock_client(runtime, options["client"])
        else:
            self._switch_limit(runtime, options["name"].strip(), enabled=action == "on")

    def _list_limits(self, runtime: Runtime) -> None:
        limits: list[RateLimit] = runtime.scheduler.run_query_with_timeout(
            lambda: list(RateLimit.objects.using_primary())
        )
        if not limits:
            self.stdout.write("There are no limits.")
            return
        rows = [("NAME", "STATE", "RATE", "KEY", "METHODS", "PATHS")]
        for limit in limits:
            status = limit.get_status()
            methods = limit.methods or "all"
            paths = status.error_message or " ".join(limit.paths.splitlines()) or "whole site"
            rows.append((limit.name, status.state, limit.rate, limit.key, methods, paths))
        self.stdout.write(format_table(rows))

    def _switch_limit(self, runtime: Runtime, name: str, *, enabled: bool) -> None:
        limit: RateLimit = runtime.scheduler.run_query_with_timeout(
            lambda: _set_limit_enabled(name, enabled=enabled)
        )
        runtime.publish_rules()
        status = limit.get_status()
        self.stdout.write(f'"{limit}" is {status.state}. {status.error_message}'.strip())

    def _unblock_client(self, runtime: Runtime, search_text: str) -> None:
        if not search_text.strip():
            raise CommandError("Give an address, a username or a key.")
        rule_set = compile_rule_set(runtime.publish_rules())
        store = runtime.stores.find_counting_store()
        runtime.publisher.store.run_housekeeping()
        runtime.recorder.flush_events(DATABASE_TIMEOUT)
        has_composite_keys = any(
            limit.key.parts or limit.is_login_limit for limit in rule_set.limits
        )
        if has_composite_keys and not runtime.recorder.is_blocking:
            # Device and composite keys are known only from the log, so let the workers write it.
            time.sleep(WRITE_INTERVAL + LOG_WRITE_MARGIN_SECONDS)

        profile = ClientProfile.from_search_text(search_text)
        now = time.time()
        reset_usages = client_usage.unblock_client(rule_set, store, profile, now)
        if reset_usages:
            names = dict.fromkeys(f'"{usage.limit.name}"' for usage in reset_usages if usage.limit)
            self.stdout.write(f"Unblocked {profile.label}, under {', '.join(names)}.")
        elif profile.is_ambiguous and not profile.recent_refusals:
            raise CommandError("That is no address or user, and no limit has counted it as a key.")
        else:
            self.stdout.write(
                f"No limit had counted {profile.label}, so there was nothing to lift."
            )

        for usage in client_usage.read_profile_usages(rule_set, store, profile, now):
            if usage.is_refused:
                message = f"Still refused. {describe_refusal_cause(usage, profile)}"
                if not usage.is_blocked:
                    message += f" To lift that: limits unblock {shlex.quote(usage.client_key)}"
                self.stdout.write(message)
