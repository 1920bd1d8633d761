"""Field normalizers. Each returns the canonical text or raises ValidationError."""

from collections.abc import Callable

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils.translation import gettext_lazy as _

from ra_django.conf import get_config
from ra_django.rules.addresses import normalize_networks
from ra_django.rules.condition_parser import parse_conditions, validate_alternatives
from ra_django.rules.conditions import ConditionKind
from ra_django.rules.normalization import normalize_text
from ra_django.rules.patterns import normalize_patterns
from ra_django.rules.plans import parse_costs

type FieldNormalizer = Callable[[str], str]

_LOOPBACK_HOSTS = ("localhost", ".localhost", "127.0.0.1", "[::1]")


def normalize_choice(text: str) -> str:
    return text.strip().lower()


def normalize_message(text: str) -> str:
    return "\n".join(text.replace("\0", "").strip().splitlines())


def normalize_paths(text: str) -> str:
    """Normalize path patterns. On a single-host site, a pasted URL is reduced to its path."""
    hosts = {host.lower().removeprefix("www.") for host in settings.ALLOWED_HOSTS}
    hosts -= set(_LOOPBACK_HOSTS)
    has_wildcard = any(host.startswith((".", "*")) for host in hosts)
    if len(hosts) > 1 or has_wildcard:
        return normalize_patterns(text, ())
    return normalize_patterns(text, [*settings.ALLOWED_HOSTS, *_LOOPBACK_HOSTS])


def normalize_costs(text: str) -> str:
    costs = parse_costs(text)
    return "\n".join(
        f"{normalize_paths(path_cost.pattern.text)} = {path_cost.cost}" for path_cost in costs
    )


def normalize_conditions(text: str, *, require_all: bool) -> str:
    """Normalize a `when` field (`require_all=True`) or an `unless` field."""
    conditions = parse_conditions(text, get_config().conditions, all_required=require_all)
    group_names: list[str] = []
    for condition in conditions:
        validate_alternatives(condition)
        if condition.kind == ConditionKind.ADDRESS:
            normalize_networks(" ".join(condition.values))  # called only to validate
        elif condition.kind == ConditionKind.GROUP:
            group_names.extend(condition.values)
    if group_names:
        _validate_groups_exist(group_names)
    return "\n".join(map(str, conditions))


def _validate_groups_exist(group_names: list[str]) -> None:
    stored_names = apps.get_model("auth", "Group").objects.values_list("name", flat=True)
    known_names = {normalize_text(name).casefold() for name in stored_names}
    for name in group_names:
        if "*" not in name and name.casefold() not in known_names:
            raise ValidationError(_("No group is named “%(name)s”."), params={"name": name})
