"""The time that the middleware spends on one request that is made to be slow to read.

The site's process runs under a memory cap. Bodies are up to 2.5 MiB, and headers up to the 64 KiB
that uvicorn accepts.
"""

import io
import json
import resource
import time
from dataclasses import dataclass, field
from statistics import median

from bench.sites import build_ra_django_settings, call_in_site, create_temporary_site

BODY_BYTES = 2_621_000
HEADER_BYTES = 65_000
MEMORY_CAP_MEGABYTES = 256  # of private, writable memory
MAX_MILLISECONDS = 50
JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"


@dataclass(frozen=True)
class LargeRequest:
    content_type: str = ""
    body: bytes = b""
    environ: dict[str, str] = field(default_factory=dict)


def repeat_to_size(unit, size=BODY_BYTES):
    return unit * (size // len(unit))


def build_json_request(email, *, content_type=JSON, encoding="utf-8"):
    body = json.dumps({"email": email}, ensure_ascii=False).encode(encoding)
    return LargeRequest(content_type, body)


def build_array_request(item, count):
    return LargeRequest(JSON, b'{"email": "a", "x": [%b0]}' % (item * count))


def build_multipart_request(parameters, value, count):
    part = b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (parameters, value)
    return LargeRequest(MULTIPART, part * count + b"--b--\r\n")


def build_header_request(name, unit, content_type=""):
    return LargeRequest(content_type, environ={name: repeat_to_size(unit, HEADER_BYTES)})


def build_requests():
    punycode = f"{JSON}; charset=punycode"
    ideographs = "".join(map(chr, range(0x4E00, 0x9E00)))
    # Each mark has a lower combining class than the last, so normalizing must reorder them all.
    marks = "\u0345" * 4000 + "\u0316" * 4000
    return {
        "JSON, a slow codec": LargeRequest(punycode, b"-" + repeat_to_size(b"a9", 400_000)),
        "JSON, UTF-7": LargeRequest(f"{JSON}; charset=utf-7", repeat_to_size(b"+AGE-")),
        "JSON, GB18030": build_json_request(
            ideographs * 12, content_type=f"{JSON}; charset=gb18030", encoding="gb18030"
        ),
        "JSON, a 2.5 MB value": build_json_request("é" * (BODY_BYTES // 2)),
        "JSON, distinct characters": build_json_request(ideographs),
        "JSON, ligatures that expand": build_json_request("\ufdfa" * 32_000),
        "JSON, 8,000 ligatures": build_json_request("\ufdfa" * 8000),
        "JSON, combining marks": build_json_request(marks),
        "JSON, escapes": LargeRequest(JSON, b'{"x": "%b"}' % repeat_to_size(b"\\u00e9")),
        "JSON, a million objects": build_array_request(b"{},", BODY_BYTES // 3),
        "JSON, 49,000 objects": build_array_request(b'{"a":"b"},', 49_000),
        "JSON, 99,000 floats": build_array_request(b"1.234567890123456789e-300,", 99_000),
        "JSON, long integers": build_array_request(b"9" * 4000 + b",", 650),
        "JSON, nested": LargeRequest(JSON, b"[" * 99_000),
        "form, escapes": LargeRequest(FORM, b"email=a&x=" + repeat_to_size(b"%41")),
        "form, an escaped value": LargeRequest(FORM, b"email=" + b"%41" * 43_000),
        "form, 4,900 escaped names": LargeRequest(FORM, b"%41%41%41%41%41=a&" * 4900),
        "form, a million fields": LargeRequest(FORM, repeat_to_size(b"a&")),
        "form, as JSON too": LargeRequest("*/*", build_array_request(b'{"a":"b"},', 49_000).body),
        "multipart, empty parts": LargeRequest(MULTIPART, repeat_to_size(b"--b\r\n")),
        "multipart, 2,400 long headers": build_multipart_request(b"x" * 960, b"", 2400),
        "multipart, a large field": build_multipart_request(b'name="email"', b"a" * 2_600_000, 1),
        "multipart, punycode names": build_multipart_request(
            b"name*=punycode''-" + b"a9" * 450, b"", 16
        ),
        "multipart, semicolons": build_multipart_request(b'name="email' + b";" * 950, b"", 16),
        "query, escapes": LargeRequest(environ={"QUERY_STRING": "token=" + "%41" * 21_000}),
        "query, a slow codec": build_header_request("QUERY_STRING", "a9", punycode),
        "query, many values": LargeRequest(environ={"QUERY_STRING": "action=%41%41&" * 990}),
        "User-Agent, 64 kB": build_header_request("HTTP_USER_AGENT", "Crawler "),
        "User-Agent, 4 kB": LargeRequest(environ={"HTTP_USER_AGENT": "Crawler " * 600}),
        "Accept": build_header_request("HTTP_ACCEPT", "text/html;q=1,"),
        "Cookie": build_header_request("HTTP_COOKIE", 'a="\\101";'),
        "X-Forwarded-For": build_header_request("HTTP_X_FORWARDED_FOR", "10.0.0.1,"),
        "an API key": build_header_request("HTTP_X_KEY", "Bearer "),
        "Host": build_header_request("HTTP_HOST", "a."),
        "a path": build_header_request("PATH_INFO", "/a"),
    }


def create_rules():
    from ra_django.models import MaintenanceWindow, RateLimit

    crawlers = ", ".join(f"*Crawler{index}*, Robot{index}" for index in range(100))
    fields_by_name = {
        "body": {"key": "post:email"},
        "query": {"key": "get:token"},
        "header": {"key": "header:X-Key", "paths": "*/a/*"},
        "crawlers": {"when": f"header:User-Agent: {crawlers}"},
        "action": {"when": "get:action: export, *import*"},
        **{f"host {index}": {"when": f"host: *.h{index}.example"} for index in range(5)},
    }
    for name, fields in fields_by_name.items():
        RateLimit.objects.create(name=name, rate="100000/m", **fields)
    MaintenanceWindow.objects.create(name="window", bypass_nonce="a" * 32, unless="host: localhost")


def measure_milliseconds(middleware, large_request):
    from django.core.handlers.wsgi import WSGIRequest

    environ = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": "/a/",
        "REMOTE_ADDR": "10.0.0.1",
        "HTTP_HOST": "localhost",
        "CONTENT_TYPE": large_request.content_type,
        "CONTENT_LENGTH": str(len(large_request.body)),
        "wsgi.input": io.BytesIO(large_request.body),
        "wsgi.url_scheme": "http",
        **large_request.environ,
    }
    request = WSGIRequest(environ)
    started_at = time.thread_time()
    middleware(request)
    return (time.thread_time() - started_at) * 1000


def print_durations():
    from django.http import HttpResponse

    from ra_django.log import active_failures
    from ra_django.middleware import RetryAfterMiddleware

    memory_cap = MEMORY_CAP_MEGABYTES * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (memory_cap, memory_cap))
    create_rules()
    middleware = RetryAfterMiddleware(lambda request: HttpResponse())
    measure_milliseconds(middleware, LargeRequest())
    durations = {}
    for label, large_request in build_requests().items():
        samples = [measure_milliseconds(middleware, large_request) for _ in range(5)]
        durations[label] = (median(samples), max(samples))
    # The middleware logs a MemoryError, and admits the request.
    assert not active_failures, active_failures
    print(json.dumps(durations))


def main():
    with create_temporary_site(build_ra_django_settings()) as site:
        durations = json.loads(call_in_site(site.migrate(), print_durations))
    print(f"\n{'A request that is slow to read':40}  median   worst (ms of CPU)")
    for label, (median_ms, worst_ms) in durations.items():
        print(f"  {label:38}{median_ms:8.1f}{worst_ms:8.1f}")
    worst_ms = max(worst_ms for _median_ms, worst_ms in durations.values())
    is_met = worst_ms <= MAX_MILLISECONDS
    print(
        f"  => worst: {worst_ms:.1f} ms (target {MAX_MILLISECONDS}) {'met' if is_met else 'MISSED'}"
    )


if __name__ == "__main__":
    main()
