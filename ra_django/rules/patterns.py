"""Path patterns, and the parsing of a rule's `paths` and `except_paths` fields."""

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ra_django.rules.normalization import split_list_entries, strip_invisible

MAX_PATTERNS = 200
MAX_PATTERN_LENGTH = 500
# Stands for a placeholder such as <id> in `Pattern.segments`.
ANY_SEGMENT = "\0"

_URL_NAME_PREFIX = "name:"
_URL_ORIGIN = re.compile(r"https?://[^/?#]*", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"<[\w: ]+>")
_PATH_PLACEHOLDER = re.compile(r"< *path *:[\w ]+>")
_LAST_PATH_PLACEHOLDER = re.compile(rf"{_PATH_PLACEHOLDER.pattern}/?$")
_REGEX_SYNTAX = re.compile(r"[\^$\\()\[\]|?]|\.[*+]")
_STRAY_PUNCTUATION = re.compile(r"[\"`]|^'|['.:,;] *($|#)|[\s,;]['/]")


@dataclass(frozen=True, slots=True)
class Pattern:
    text: str

    @property
    def url_name(self) -> str:
        """The name in a `name:` pattern, or "" for a path pattern."""
        if self.text.startswith(_URL_NAME_PREFIX):
            return self.text.removeprefix(_URL_NAME_PREFIX)
        return ""

    @property
    def segments(self) -> list[str]:
        # As in Django, <path:name> is one or more segments.
        text = _PATH_PLACEHOLDER.sub("*", _LAST_PATH_PLACEHOLDER.sub("<first>/*", self.text))
        return [
            ANY_SEGMENT if _PLACEHOLDER.fullmatch(segment) else unquote(segment)
            for segment in text.split("/")
            if segment
        ]

    @property
    def literal_path(self) -> str | None:
        """The only matching path, without a trailing slash, or None if several can match."""
        if self.url_name or "*" in self.text or "<" in self.text:
            return None
        return "/".join(["", *self.segments])


def parse_patterns(text: str) -> tuple[Pattern, ...]:
    """Parse one pattern a line. It is lenient, so that any rule that was once saved loads."""
    lines = [line.strip() for line in strip_invisible(text).splitlines() if line.strip()]
    if len(lines) > MAX_PATTERNS or any(len(line) > MAX_PATTERN_LENGTH for line in lines):
        raise ValidationError(
            _("A rule takes up to %(most)d patterns of up to %(length)d characters."),
            params={"most": MAX_PATTERNS, "length": MAX_PATTERN_LENGTH},
        )
    return tuple(dict.fromkeys(map(_parse_pattern, lines)))


def normalize_patterns(text: str, removable_hosts: Container[str] = ()) -> str:
    """Validate strictly, and return the canonical text to save.

    A full URL is reduced to its path only if its host is in `removable_hosts`.
    """
    lines = [re.sub(r"(?i)^<(https?://.*)>$", r"\1", line) for line in split_list_entries(text)]
    if text.strip() and not lines:
        raise ValidationError(_("There is no path here, only a note. For none, leave this empty."))
    for line in lines:
        if message := _find_lossy_input_error(line, removable_hosts):
            raise ValidationError(message, params={"text": line})
    return "\n".join(pattern.text for pattern in parse_patterns("\n".join(lines)))


@lru_cache(4096)
def _parse_pattern(line: str) -> Pattern:
    if name_match := re.fullmatch(r"name\s*:\s*(.*)", line, re.IGNORECASE):
        if not re.fullmatch(r"[\w.:-]+(:\*)?", name_match[1]):
            raise ValidationError(
                _("“%(text)s” is not a URL name. Write it like name:api:order-detail."),
                params={"text": line},
            )
        return Pattern(_URL_NAME_PREFIX + name_match[1])
    # Remove the origin, the query and the fragment.
    if origin := _URL_ORIGIN.match(line):
        path = re.split(r"[?#]", line[origin.end() :])[0]
    else:
        path = re.sub(r"\?[\w.%\[\]-]+=.*|(?<=.)#.*", "", line).rstrip()
    if message := _find_syntax_error(path):
        raise ValidationError(message, params={"text": line})
    return Pattern(re.sub(r"/+", "/", path if path.startswith("*") else f"/{path}"))


def _find_syntax_error(path: str) -> str | None:
    """Return a message template with a `text` parameter, or None if `path` is valid."""
    if _REGEX_SYNTAX.search(path):
        return _(
            "“%(text)s” looks like a regular expression. Write /api/* for everything under "
            "a path, and /orders/<id>/ for one changing segment."
        )
    if re.search(r"[\s,;]/|[\x00-\x1f#]", path):
        return _("“%(text)s” is not one path. Put each on its own line, with nothing else.")
    if re.match(r"([\w-]+(\.[\w-]+)+|localhost)(:\d+)?/|\w+://", path):
        return _("“%(text)s” seems to start with a host. Give the path alone, such as /login/.")
    literal_segments = (part for part in path.split("/") if not _PLACEHOLDER.fullmatch(part))
    if any(re.search(r"[<>{}]|^:", segment) for segment in literal_segments):
        return _("In “%(text)s”, write a changing segment whole, as in /orders/<id>/.")
    return None


def _find_lossy_input_error(line: str, removable_hosts: Container[str]) -> str | None:
    """Return a message template if parsing would drop a part of `line` or never match it."""
    url = urlsplit(line) if re.match(r"(?i)https?://[\w.:-]*(/|$|\?)", line) else None
    if url and url.hostname not in removable_hosts:
        return _(
            "“%(text)s” has a host, and its path alone would cover every host. Give the path, "
            "and for one host add the condition host: example.com."
        )
    if re.search(r"\?[\w.%\[\]-]+=", line) or (url and url.query):
        return _(
            "“%(text)s” has a query, and its path alone would cover every query. Give the path, "
            "and for one query add a condition such as get:action: export."
        )
    if re.match(r"(re_)?(path|url)\(", line):
        return _("“%(text)s” is a line of a URLconf. Give its whole path, such as /hooks/pay/.")
    if _STRAY_PUNCTUATION.search(line) and not _REGEX_SYNTAX.search(line):
        return _("“%(text)s” is not one path. Put each on its own line, with nothing else.")
    has_space = re.search(r"\s", line) and not line.lower().startswith("name")
    if has_space and not _find_syntax_error(line.partition("#")[0]):
        return _("“%(text)s” is not one path. Start a note with #, and write a space as %%20.")
    return None
