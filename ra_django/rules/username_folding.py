"""Username folding: spellings that a database collation treats as equal get one form."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

from ra_django.rules.normalization import normalize_text

# Bounds on the work for one value. No real name is near either.
MAX_FOLDED_LENGTH = 32_768
MAX_DISTINCT_CHARACTERS = 256
# What every value past a bound folds to.
_OVERSIZED = "\0"

_KANA_NAME = re.compile(r"(?:HIRAGANA|KATAKANA) LETTER (?:SMALL )?(\w+)")
# The Unicode name of a variant of an ASCII letter, such as "LATIN SMALL LETTER O WITH STROKE".
_LATIN_NAME = re.compile(r"LATIN .*?(?:LETTER|LIGATURE) (?:[A-Z-]{3,} )*?([A-Z]{1,2}|ETH)\b")
# MariaDB's equivalents for characters whose Unicode name and decomposition do not give them.
# Each entry is a first code point, and the equivalents of the consecutive characters from there.
_IRREGULAR_FOLDS = {
    chr(first_code_point + offset): equivalent
    for first_code_point, equivalents in {
        0x18D: "zw",
        0x1BE: "ts",
        0x345: "",
        0x9F4: "1 2 3 4",
        0xF2A: "1 2 3 4 5 6 7 8 9 0",
        0x1CF2: " ",
        0xA79A: "a a o o u u",
        0xA7C0: "a a",
        0xFE73: "",
        0x10780: "aa",
        0x1F18B: "ic pa sa ab wc dj cl cool free id new ng ok sos up! vs 3d 2ndscr 2k 4k 8k 5.1 7.1"
        " 22.2 60p 120p d hc hdr hi-res lossless shv uhd vod",
    }.items()
    for offset, equivalent in enumerate(equivalents.split(" "))
}


def _get_base_form(character: str) -> str:
    """Return the base letters or digits of a decomposed character, or "" if it is ignorable."""
    if character.isascii():
        return character if character.isprintable() else ""
    unicode_name = unicodedata.name(character, "")
    if latin := _LATIN_NAME.search(unicode_name):
        return "d" if latin[1] == "ETH" else latin[1].lower()
    if kana := _KANA_NAME.fullmatch(unicode_name):
        return kana[1].lower()
    number = unicodedata.numeric(character, None)
    if number is not None and number.is_integer():
        return f"{number:.0f}"
    # Collations ignore accents, control characters and many symbols. Some equate all emoji.
    return character if unicodedata.category(character) in ("Ll", "Lu", "Lo") else ""


@lru_cache(4096)
def _fold_character(character: str) -> str:
    if character in _IRREGULAR_FOLDS:
        return _IRREGULAR_FOLDS[character]
    # A standalone accent decomposes into a space and a combining accent.
    caseless = unicodedata.normalize("NFKD", character).upper().casefold().lstrip(" ") or " "
    return "".join(map(_get_base_form, unicodedata.normalize("NFKD", caseless)))


@lru_cache(4096)
def _fold_latin_character(character: str) -> str:
    """Fold a Latin letter, an accent or an invisible character. Others only lose their case."""
    is_invisible = unicodedata.category(character) in ("Cc", "Cf") or not normalize_text(character)
    if is_invisible or "\u0300" <= character <= "\u036f":
        return ""
    normalized = unicodedata.normalize("NFKC", character).casefold()
    is_latin = unicodedata.name(normalized[0], "").startswith("LATIN")
    return _fold_character(character) if is_latin else normalized


def _fold_text(text: str, fold_character: Callable[[str], str]) -> str:
    if len(text) > MAX_FOLDED_LENGTH:
        return _OVERSIZED
    if text.isascii() and text.isprintable():
        return text.lower().strip()
    if len(characters := set(text)) > MAX_DISTINCT_CHARACTERS:
        return _OVERSIZED
    table = {ord(character): fold_character(character) for character in characters}
    return text.translate(table).strip()


def fold_username(username: str) -> str:
    """Return the folded form. Merging too much is safe: two accounts then share one quota."""
    folded = _fold_text(username, _fold_character)
    return re.sub("ss+", "s", folded)  # ß is "ss" in some collations and "s" in others


def fold_field_value(value: str) -> str:
    """Fold only what leaves a value the same to a reader: case, Latin accents and invisibles."""
    return _fold_text(value, _fold_latin_character)
