import json
import time
from argparse import ArgumentParser
from typing import Any

from ra_django.events import reports
from ra_django.events.log_rows import HOUR, MINUTE
from ra_django.management.base import OperatorCommand, format_table, parse_duration_argument
from ra_django.rules.durations import describe_duration
from ra_django.runtime.factory import get_runtime
from ra_django.tasks import DATABASE_TIMEOUT

RANKING_SIZE = 10

# Pairs of name and request count, by the ranking's JSON key.
type Rankings = dict[str, list[tuple[str, int]]]


class Command(OperatorCommand):
    help = "Sum up the requests that were refused."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--since", type=parse_duration_argument, default="1h", metavar="1h")
        parser.add_argument("--json", action="store_true")

    def handle(self, *args: Any, since: int, **options: Any) -> None:
        runtime = get_runtime()
        # Locates the state directory, where stopped workers may have left unsaved refusals.
        runtime.publisher.store.run_housekeeping()
        runtime.recorder.flush_events(DATABASE_TIMEOUT)
        now = int(time.time())
        query = reports.LogQuery(start=(now - since) // MINUTE * MINUTE, end=now + HOUR)
        summary = reports.summarize_refusals(query, HOUR, reports.get_rule_names())
        top_clients = reports.get_top_clients(query, refused_only=True)
        top_rules = summary.refused_by_rule.most_common(RANKING_SIZE)
        rankings = {
            "rules": [(name or "blocks", count) for name, count in top_rules],
            "endpoints": summary.refused_by_endpoint.most_common(RANKING_SIZE),
            "clients": [
                (entry.client_key or "others", entry.request_count) for entry in top_clients.clients
            ],
        }
        print_report = self._print_json if options["json"] else self._print_tables
        print_report(
            summary, rankings, since=since, has_all_clients=top_clients.sampled_since is None
        )

    def _print_json(
        self,
        summary: reports.RefusalSummary,
        rankings: Rankings,
        *,
        since: int,
        has_all_clients: bool,
    ) -> None:
        report: dict[str, object] = {
            "total": summary.refused_count,
            "by_status": {status: summary.totals[status] for status in ("429", "503", "403")},
            "would_have_refused": summary.totals["observed"],
            "since_seconds": since,
        }
        for title, ranking in rankings.items():
            report[title] = [{"name": name, "count": count} for name, count in ranking]
        report["clients_complete"] = has_all_clients
        self.stdout.write(json.dumps(report, indent=2))

    def _print_tables(
        self,
        summary: reports.RefusalSummary,
        rankings: Rankings,
        *,
        since: int,
        has_all_clients: bool,
    ) -> None:
        totals = summary.totals
        self.stdout.write(
            f"{summary.refused_count} refused in the last {describe_duration(since)}: "
            f"{totals['429']} with 429, {totals['503']} with 503, {totals['403']} blocked. "
            f"Observing limits would have refused {totals['observed']}."
        )
        for title, ranking in rankings.items():
            if not ranking:
                continue
            heading = f"TOP {title.upper()}"
            if title == "clients" and not has_all_clients:
                heading += " (from the newest rows)"
            self.stdout.write("\n" + format_table([(heading, "REQUESTS"), *ranking]))
