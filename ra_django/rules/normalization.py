"""Normalization of text that people type or paste."""

import re
import unicodedata
from collections.abc import Callable

_INVISIBLE_CHARACTERS = re.compile(
    "[\0\xad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
_STRING_LITERAL = r"""r?(?:"[^"]*"|'[^']*'|`[^`]*`)"""
# A line of a list in a settings file, such as: PATHS = ["/a/", "/b/",
_LIST_LITERAL_LINE = re.compile(rf"(\w+ ?\+?= ?)?[\[({{]? ?({_STRING_LITERAL}[ ,]*)*[\])}}]?")
_COMMENT = re.compile(r"(^|\s)(#|//\s).*|^[ \t]*;.*", re.MULTILINE)
_BULLET = re.compile(r"^\s*([-*•]|\d+[.)])\s+")
_TO_ASCII_PUNCTUATION = str.maketrans("‘’“”「」、。‐‑–—−⁄∕", '\'\'"""",.-----//')


def normalize_text(text: str) -> str:
    """Remove invisible characters, and map full-width letters, quotes and dashes to ASCII."""
    if text.isascii():
        return text.replace("\0", "")
    visible_text = _INVISIBLE_CHARACTERS.sub("", text)
    return unicodedata.normalize("NFKC", visible_text).translate(_TO_ASCII_PUNCTUATION)


def strip_invisible(text: str) -> str:
    """Remove invisible characters and outer whitespace. Use it for names and messages."""
    return _INVISIBLE_CHARACTERS.sub("", text).strip()


def strip_comments(text: str) -> str:
    return _COMMENT.sub("", text)


def strip_quotes(text: str) -> str:
    """Remove outer whitespace and one pair of matching quotes."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"`"
    return text[1:-1].strip() if is_quoted else text


def split_list_entries(
    text: str, remove_comments: Callable[[str], str] = strip_comments
) -> list[str]:
    """Return the non-empty entries of a list, without comments, bullets, brackets or quotes."""
    entries: list[str] = []
    for line in remove_comments(normalize_text(text)).splitlines():
        entry = _BULLET.sub("", line).strip(" \t,;")
        if _LIST_LITERAL_LINE.fullmatch(entry):
            literals = re.findall(_STRING_LITERAL, entry)
            entries.extend(literal.lstrip("r")[1:-1].strip() for literal in literals)
        else:
            entries.append(entry)
    return [entry for entry in entries if entry]
