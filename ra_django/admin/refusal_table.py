"""Rows for the table of recent refusals, on the dashboard and on a client's page."""

from dataclasses import dataclass
from urllib.parse import urlencode

from ra_django.admin.filters import DashboardFilters
from ra_django.events.reports import RuleNames, RuleReference
from ra_django.models import ThrottledRequest
from ra_django.presentation.descriptions import describe_endpoint
from ra_django.rules.client_keys import ClientKey, ClientKind, describe_client
from ra_django.rules.durations import describe_approximate_duration


@dataclass(frozen=True)
class ClientLink:
    label: str
    query_string: str  # for the client's page


@dataclass(frozen=True)
class RefusalEntry:
    row: ThrottledRequest
    client: ClientLink
    related_clients: list[ClientLink]  # the request's address and key, if not the client itself
    username: str  # empty if another label in the row shows it
    rule_name: str
    rule_link: str
    endpoint: str
    endpoint_link: str
    wait: str
    can_unblock: bool


def build_client_query_string(lookup_id: str) -> str:
    return "?" + urlencode({"id": lookup_id})


def build_refusal_entry(
    row: ThrottledRequest, rule_names: RuleNames, filters: DashboardFilters | None = None
) -> RefusalEntry:
    """Prepare `row` for display. With `filters`, its rule and endpoint link to a filtered view."""
    client_label = describe_client(row.client, row.username)
    related_labels: dict[str, str] = {}
    if row.address:
        related_labels[ClientKey.from_value(ClientKind.IP, row.address)] = row.address
    if row.key:
        related_labels[row.key] = describe_client(row.key, row.username)
    rule_name = rule_names.get(RuleReference(row.kind, row.rule_id), row.rule)
    was_rate_limited = row.kind == "limit" and row.status == 429 and not row.observed
    return RefusalEntry(
        row=row,
        client=ClientLink(client_label, build_client_query_string(row.client)),
        related_clients=[
            ClientLink(label, build_client_query_string(client_key))
            for client_key, label in related_labels.items()
            if client_key != row.client
        ],
        username="" if row.key or row.username in client_label else row.username,
        rule_name=rule_name,
        rule_link=filters.build_link(rule=rule_name) if filters else "",
        endpoint=describe_endpoint(row.endpoint),
        endpoint_link=filters.build_link(endpoint=row.endpoint) if filters else "",
        wait=describe_approximate_duration(row.retry_after),
        can_unblock=was_rate_limited and bool(row.client),
    )
