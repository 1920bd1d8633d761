"""Finds one field in a form or a JSON body, with a bound on the work that any body can cause.

Each function raises ValueError for a body that is invalid or past a bound.
"""

import codecs
import json
import re
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

# Objects, arrays and commas. Parsing this many takes about 15 ms.
MAX_JSON_DELIMITERS = 100_000
MAX_LEGACY_CHARSET_BYTES = 512 * 1024
MAX_FORM_FIELDS = 5000
# Of a URL-encoded field, with its name.
MAX_FIELD_BYTES = 128 * 1024
# Multipart fields whose headers may spell the name. Django parses each in up to 1 ms.
MAX_CANDIDATE_PARTS = 16
_MAX_PART_HEADER_BYTES = 1024  # as in Django
# A name's character is at most four bytes, each of which a percent sign encodes in three.
_MAX_BYTES_PER_CHARACTER = 12
# The codecs that decode in linear time, in C. Punycode, for one, is quadratic.
_LINEAR_CODEC = re.compile(
    r"utf-(8|16|32).*|ascii|(iso8859|iso2022|cp|koi8|mac|euc|gb|big5|shift_jis|tis).*"
)


def has_linear_codec(encoding: str | None) -> bool:
    """Return whether it is safe to decode with `encoding`, which the client has chosen."""
    return not encoding or bool(_LINEAR_CODEC.fullmatch(codecs.lookup(encoding).name))


def parse_json_field(body: bytes, encoding: str | None, field_name: str) -> Mapping[str, object]:
    """Return a mapping with only `field_name`, which is empty if the JSON has no such field."""
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_DELIMITERS:
        raise ValueError(f"the body has more than {MAX_JSON_DELIMITERS} JSON delimiters")
    is_unicode = not encoding or codecs.lookup(encoding).name.startswith("utf")
    if not is_unicode and len(body) > MAX_LEGACY_CHARSET_BYTES:
        raise ValueError(f"the body is in {encoding}, and over {MAX_LEGACY_CHARSET_BYTES} bytes")
    # Converting numbers can take far longer than parsing, so they stay text; a float as bytes.
    text = body.decode(encoding) if encoding else body
    document = json.loads(text, parse_int=str, parse_float=str.encode)
    if not (isinstance(document, dict) and field_name in document):
        return {}
    value = document[field_name]
    return {field_name: float(value) if isinstance(value, bytes) else value}


def reduce_urlencoded_body(body: bytes, field_name: str) -> bytes:
    """Return a body with only the last `field_name`, which is the one that a view reads."""
    if body.count(b"&") >= MAX_FORM_FIELDS:
        raise ValueError(f"the form has more than {MAX_FORM_FIELDS} fields")
    max_name_length = len(field_name) * _MAX_BYTES_PER_CHARACTER
    encoded_name = field_name.encode()
    for field in reversed(body.split(b"&")):
        name = field[: max_name_length + 1].partition(b"=")[0]
        if name.count(b"%") <= len(encoded_name) and unquote_to_bytes(name) == encoded_name:
            return _check_field_size(field)
    return b""


def reduce_multipart_body(body: bytes, boundary: str, field_name: str, encoding: str) -> bytes:
    """Return a body with only the parts that may be `field_name`."""
    separator = b"--" + boundary.encode("ascii")
    if body.count(separator) > MAX_FORM_FIELDS:
        raise ValueError(f"the form has more than {MAX_FORM_FIELDS} parts")
    if "-".encode(encoding) != b"-":
        raise ValueError(f"the names of parts cannot be searched in the encoding {encoding}")
    encoded_name = field_name.encode(encoding)
    parts = []
    for part in body.split(separator):
        headers = part[:_MAX_PART_HEADER_BYTES].partition(b"\r\n\r\n")[0]
        if encoded_name in headers or _may_encode_name(headers):
            parts.append(part)
            if len(parts) > MAX_CANDIDATE_PARTS:
                raise ValueError(f"more than {MAX_CANDIDATE_PARTS} parts may be {field_name!r}")
    return separator.join([b"", *parts, b"--\r\n"])


def _may_encode_name(part_headers: bytes) -> bool:
    """A part's name may be escaped, or encoded as in RFC 2231."""
    return b"\\" in part_headers or b"name*" in part_headers.lower().replace(b"filename*", b"")


def _check_field_size(field: bytes) -> bytes:
    if len(field) > MAX_FIELD_BYTES:
        raise ValueError(f"the field is longer than {MAX_FIELD_BYTES} bytes")
    return field
