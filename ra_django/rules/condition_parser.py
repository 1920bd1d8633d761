"""Parsing of a rule's `when` and `unless` fields."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ra_django.rules.addresses import STARTS_WITH_ADDRESS, parse_networks
from ra_django.rules.conditions import (
    AddressCondition,
    Condition,
    ConditionKind,
    CustomCondition,
    GlobCondition,
    UserCondition,
)
from ra_django.rules.keys import KeyKind, normalize_source_name
from ra_django.rules.normalization import split_list_entries, strip_comments, strip_quotes

MAX_CONDITIONS = 50
MAX_ALTERNATIVES = 200
MAX_ALTERNATIVE_LENGTH = 500

_HOST_GLOB = re.compile(r"[a-z0-9*_-]+(\.[a-z0-9*_-]+)*|\[[0-9a-f:]+\]")
# Regular expression syntax, or two globs with no comma between them.
_INVALID_GLOB = re.compile(r"^\^|\\|\||\*[\s;]+\*")
# The kinds whose values are free text, in which a # may be literal, as in #fff or Order #5.
_FREE_TEXT_LINE = re.compile(r"""[-*•"' ]*(header|get|group)\s*:""", re.IGNORECASE)
_FREE_TEXT_COMMENT = re.compile(r"""\s(#|//)\s.*|(?<=[*\s"'])\s#.*""")
# As the summary of a rule writes a list. Between two words, "or" may be a part of one value.
_OR_BETWEEN_GLOBS = re.compile(r"""(?<=[*"'])\s+or\s+|\s+or\s+(?=[*"'])""", re.IGNORECASE)
_OR_BETWEEN_WORDS = re.compile(r"\s+or\s+", re.IGNORECASE)
# Products with a semicolon or a dash between them, which no header has outside parentheses.
_ANNOTATED_PRODUCT = re.compile(r"[^*(/]+(;| - )[^*]*")
# How nginx and regular expressions write "contains".
_FOREIGN_WILDCARDS = re.compile(r"(?:~\*? ?(?:\.[*+])?|\.[*+])(?P<text>.+?)(?:\.[*+])?")


def parse_conditions(
    text: str, custom_names: Collection[str], *, all_required: bool
) -> list[Condition]:
    """Parse one condition a line. `custom_names` are the names in the CONDITIONS setting.

    `all_required` is true for `when`, where two lines about one subject could never both match.
    """
    parsed = [
        _parse_condition(line, custom_names) for line in _split_logical_lines(text, custom_names)
    ]
    conditions = list({str(condition): condition for condition in parsed}.values())
    if all_required:
        _reject_repeated_subjects(conditions)
    conditions = _merge_address_conditions(conditions)
    if len(conditions) > MAX_CONDITIONS:
        raise ValidationError(_("Give up to %(most)d conditions."), params={"most": MAX_CONDITIONS})
    return conditions


def parse_host(text: str) -> str:
    """Return a host or host glob in lower case and IDNA form, without a scheme."""
    host = re.sub(r"^https?://|\.?/?$", "", text.strip().lower())
    try:
        host = host.encode("idna").decode()
    except UnicodeError:
        host = ""
    if not _HOST_GLOB.fullmatch(host):
        raise ValidationError(
            _("“%(text)s” is not a host. Write it like *.example.com, with no port or path."),
            params={"text": text},
        )
    return host


def validate_alternatives(condition: Condition) -> None:
    """Reject values that load, but that nobody means literally. Call it when a rule is saved."""
    if condition.kind not in (ConditionKind.HEADER, ConditionKind.GET):
        return
    if condition.name == "useragent":
        raise ValidationError(_("Did you mean %s?") % "header:User-Agent")
    for glob in condition.values:
        if foreign := _FOREIGN_WILDCARDS.fullmatch(glob):
            spelling = f"*{foreign['text']}*"
        elif condition.name == "user-agent" and _ANNOTATED_PRODUCT.fullmatch(glob):
            spelling = glob.replace(";", ",").replace(" ,", ",").partition(" - ")[0]
        else:
            spelling = _OR_BETWEEN_WORDS.sub(", ", glob)
        if spelling != glob:
            raise ValidationError(
                _("“%(text)s” would be matched literally. Write it like this: %(spelling)s"),
                params={"text": glob, "spelling": spelling},
            )


def _strip_condition_comments(text: str) -> str:
    return "\n".join(
        _FREE_TEXT_COMMENT.sub("", line) if _FREE_TEXT_LINE.match(line) else strip_comments(line)
        for line in text.splitlines()
    )


def _split_logical_lines(text: str, custom_names: Collection[str]) -> Iterator[str]:
    """Yield the text of each condition. Its values may follow it, as in a YAML or JSON list."""
    lines: list[str] = []
    for line in map(strip_quotes, split_list_entries(text, _strip_condition_comments)):
        if lines and not _is_continuation(lines[0], line, custom_names):
            yield _join_lines(lines)
            lines = []
        lines.append(line)
    if lines:
        yield _join_lines(lines)


def _join_lines(lines: Sequence[str]) -> str:
    first_line, *values = lines
    if _get_kind(first_line) == ConditionKind.ADDRESS:
        return "\n".join(lines)
    return f"{first_line.removesuffix('[')} {', '.join(values)}" if values else first_line


def _is_continuation(first_line: str, line: str, custom_names: Collection[str]) -> bool:
    if _get_kind(first_line) == ConditionKind.ADDRESS:
        return bool(STARTS_WITH_ADDRESS.match(line))
    is_condition = (
        _get_kind(line) in (*ConditionKind, *custom_names) or line.lower() in custom_names
    )
    return first_line.endswith((":", "[")) and not is_condition


def _get_kind(line: str) -> str:
    return re.sub(r"[\s-]+", "_", strip_quotes(line.partition(":")[0]).lower())


def _parse_condition(line: str, custom_names: Collection[str]) -> Condition:
    _prefix, colon, argument = line.partition(":")
    kind = _get_kind(line)
    if not colon:
        if line.lower() in custom_names:
            return CustomCondition(line.lower())
        if kind in (ConditionKind.SIGNED_IN, ConditionKind.STAFF):
            return UserCondition(ConditionKind(kind))
        if kind in custom_names:
            return CustomCondition(kind)
    match kind:
        case ConditionKind.ADDRESS:
            if networks := parse_networks(argument):
                return AddressCondition(networks)
        case ConditionKind.HEADER | ConditionKind.GET:
            name, _colon, globs_text = argument.partition(":")
            name = normalize_source_name(KeyKind(kind), name.strip())
            if name and (globs := _parse_alternatives(globs_text)):
                return GlobCondition(ConditionKind(kind), name=name, values=globs)
        case ConditionKind.HOST:
            globs = _parse_alternatives(_OR_BETWEEN_WORDS.sub(", ", argument))
            if hosts := [parse_host(glob) for glob in globs]:
                return GlobCondition(ConditionKind.HOST, name="", values=hosts)
        case ConditionKind.GROUP:
            if globs := _parse_alternatives(argument):
                return GlobCondition(ConditionKind.GROUP, name="", values=globs)
    raise _create_unknown_condition_error(line, kind, custom_names)


def _parse_alternatives(text: str) -> list[str]:
    """Split comma-separated globs."""
    text = _OR_BETWEEN_GLOBS.sub(", ", text)
    # In `"a", "b"` the first and last quote are not a pair.
    is_each_quoted = re.search(r"[\"']\s*,\s*[\"']|^\s*\[[\"'*]", text)
    list_text = text.strip(" []") if is_each_quoted else strip_quotes(text)
    globs = list(dict.fromkeys(filter(None, map(strip_quotes, list_text.split(",")))))
    if len(globs) > MAX_ALTERNATIVES or any(len(glob) > MAX_ALTERNATIVE_LENGTH for glob in globs):
        raise ValidationError(
            _("A condition takes up to %(most)d alternatives of up to 500 characters."),
            params={"most": MAX_ALTERNATIVES},
        )
    for glob in globs:
        if glob.count("(") != glob.count(")") or _INVALID_GLOB.search(glob):
            raise ValidationError(
                _(
                    "“%(text)s” would match nothing. Commas separate alternatives and * is any "
                    "run of characters, as in *GPTBot*, *CCBot*."
                ),
                params={"text": glob},
            )
    return globs


def _create_unknown_condition_error(
    line: str, kind: str, custom_names: Iterable[str]
) -> ValidationError:
    message = _(
        "“%(text)s” is not a condition. Write one a line, like host: *.example.com, "
        "address: 192.0.2.0/24, header:User-Agent: *GPTBot*, get:action: export, "
        "group: Support, signed_in, staff, or a name from the CONDITIONS setting."
    ) % {"text": line[:100]}
    suggestions = get_close_matches(kind, [*ConditionKind, *custom_names], n=1)
    if STARTS_WITH_ADDRESS.match(line):
        suggestions = [f"{ConditionKind.ADDRESS}: {line[:50]}"]
    elif kind == "user_agent":
        suggestions = [f"{ConditionKind.HEADER}:{line[:50]}"]
    if kind.startswith(("not_", "!")):
        message += " " + _("To negate a condition, move it between Only when and Unless.")
    elif suggestions and suggestions[0] != kind:
        message += " " + _("Did you mean %s?") % suggestions[0]
    return ValidationError(message)


def _reject_repeated_subjects(conditions: Iterable[Condition]) -> None:
    line_counts = Counter(
        condition.subject for condition in conditions if not condition.may_query_database
    )
    for subject, line_count in line_counts.items():
        if line_count > 1:
            raise ValidationError(
                _("All of these lines must hold, so put every %(kind)s on one, with commas."),
                params={"kind": subject},
            )


def _merge_address_conditions(conditions: list[Condition]) -> list[Condition]:
    address_conditions = [
        condition for condition in conditions if isinstance(condition, AddressCondition)
    ]
    if len(address_conditions) <= 1:
        return conditions
    all_networks = " ".join(value for condition in address_conditions for value in condition.values)
    other_conditions = [
        condition for condition in conditions if not isinstance(condition, AddressCondition)
    ]
    return [AddressCondition(parse_networks(all_networks)), *other_conditions]
