"""Limiting by a field of the request body (`post:NAME`), without consuming the body."""

import json
from functools import partial
from tempfile import SpooledTemporaryFile

import pytest
from django.core.handlers.asgi import ASGIRequest
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart

from ra_django.http.key_hashing import hash_field
from ra_django.http.request_body import MAX_BODY_BYTES
from ra_django.middleware import RetryAfterMiddleware
from ra_django.models import ClientOverride
from tests.harness.in_process import create_rate_limit, create_token_headers
from tests.site import views

FORM_TYPE = "application/x-www-form-urlencoded"
JSON_TYPE = "application/json"
# The username is "decoy" if this is parsed as JSON, and "alice" if it is parsed as a form.
AMBIGUOUS_BODY = '{"username": "decoy", "x": "&username=alice&"}'


@pytest.fixture
def post_body(send_request):
    """A function that POSTs to a view that reads the request stream and returns its length."""
    return partial(send_request, "/size/", method="POST")


def test_field_value_shares_a_quota_across_encodings_and_methods(send_request):
    create_rate_limit("4/h", key="post:username")
    send_echo = partial(send_request, "/echo/", method="POST", content_type=FORM_TYPE)

    response = send_echo(remote_addr="192.0.2.0", data="username=Ann")
    assert response.text == "Ann"

    body = encode_multipart(BOUNDARY, {"username": " ann "})
    response = send_echo(remote_addr="192.0.2.1", data=body, content_type=MULTIPART_CONTENT)
    assert response.text == " ann "

    body = json.dumps({"username": "ＡＮＮ"})
    response = send_echo(remote_addr="192.0.2.2", data=body, content_type=JSON_TYPE)
    assert response.text == body

    response = send_echo(method="PUT", remote_addr="192.0.2.3", data="username=ann")
    assert response.text == "username=ann"

    assert send_echo(data="username=aNN").status_code == 429
    assert send_echo(data="username=bob").status_code == 200


@pytest.mark.parametrize(
    "body",
    ["{", "[" * 100_000, "<a/>", '{"username": ["ann"]}', json.dumps({"x": "x" * MAX_BODY_BYTES})],
    ids=["truncated", "deeply nested", "xml", "not a string", "too large"],
)
def test_unparsable_bodies_share_a_quota_and_reach_view_intact(post_body, body):
    create_rate_limit("1/h", key="post:username")
    assert post_body(data=body, content_type=JSON_TYPE).text == str(len(body))
    assert post_body(data=body, content_type=JSON_TYPE, remote_addr="192.0.2.9").status_code == 429

    # A body that only lacks the field is counted by IP.
    assert post_body(data="[1]").status_code == 200
    assert post_body(data="[1]").status_code == 429


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        pytest.param("pad=" + "x" * 2**20 + "&username=alice", FORM_TYPE, id="padded"),
        pytest.param('{"username": "alice"}', "*/*", id="wildcard type"),
        pytest.param("username=alice", "*/x-www-form-urlencoded", id="wildcard form type"),
        pytest.param(AMBIGUOUS_BODY, "*/*", id="both JSON and form"),
        pytest.param("username=%C3%A1lice", FORM_TYPE, id="accent"),
        pytest.param("username=alice" + "%E2%80%8B" * 9000, FORM_TYPE, id="zero-width spaces"),
    ],
)
def test_obfuscated_body_does_not_bypass_quota(post_body, body, content_type):
    create_rate_limit("1/h", key="post:username")
    post_body(data="username=alice", content_type=FORM_TYPE)
    response = post_body(data=body, content_type=content_type, remote_addr="192.0.2.9")
    assert response.status_code == 429


@pytest.mark.parametrize("value_length", [20, 5_000_000])
@pytest.mark.parametrize(("key", "path"), [("post:username", "/size/"), ("user", "/drf/token/")])
def test_asgi_view_reads_whole_body_without_content_length(admin_user, key, path, value_length):
    create_rate_limit(key=key)
    body = json.dumps({"username": "x" * value_length}).encode()
    authorization = create_token_headers(admin_user)["Authorization"].encode()
    headers = [(b"content-type", b"application/json"), (b"authorization", authorization)]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    with SpooledTemporaryFile() as body_file:
        body_file.write(body)
        body_file.seek(0)
        response = RetryAfterMiddleware(views.report_body_size)(ASGIRequest(scope, body_file))
    assert response.text == str(len(body))


def test_view_can_read_stream_after_middleware_reads_field(post_body):
    create_rate_limit(key="post:username")
    assert post_body(data='{"username": "ann"}', content_type=JSON_TYPE).text == "19"


def test_exempt_value_in_ambiguous_body_does_not_exempt_request(post_body):
    create_rate_limit("1/h", key="post:username")
    ClientOverride.objects.create(client=hash_field("decoy")[0])
    assert post_body(data=AMBIGUOUS_BODY, content_type="*/*").status_code == 200
    assert post_body(data=AMBIGUOUS_BODY, content_type="*/*").status_code == 429


@pytest.mark.parametrize(
    ("first_value", "second_value"),
    [("jess@a.example", "jes@a.example"), ("कोमल", "कमल"), ("мой", "мои"), ("a😀", "a😺")],
)
def test_different_values_are_different_clients(post_body, first_value, second_value):
    create_rate_limit("1/h", key="post:email")
    for value in (first_value, second_value):
        assert (
            post_body(data=json.dumps({"email": value}), content_type=JSON_TYPE).status_code == 200
        )


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        pytest.param('{"username": "ann"}-', f"{JSON_TYPE}; charset=punycode", id="slow codec"),
        pytest.param(json.dumps({"username": "é" * 40_000}), JSON_TYPE, id="long value"),
        pytest.param(json.dumps({"username": "a", "x": [0] * 10**5}), JSON_TYPE, id="many values"),
        pytest.param("username=" + "%41" * 50_000, FORM_TYPE, id="long escaped value"),
    ],
)
def test_a_body_that_would_be_slow_to_read_shares_the_unreadable_quota(
    post_body, body, content_type
):
    create_rate_limit("1/h", key="post:username")
    post_body(data="{", content_type=JSON_TYPE)
    response = post_body(data=body, content_type=content_type, remote_addr="192.0.2.9")
    assert response.status_code == 429


@pytest.mark.parametrize("name_parameter", ['name="username"', "name*=utf-8''user%6Eame"])
def test_a_multipart_field_is_found_among_other_parts(post_body, name_parameter):
    def format_part(parameters, value):
        return f"--b\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{value}\r\n"

    create_rate_limit("1/h", key="post:username")
    post_body(data="username=alice", content_type=FORM_TYPE)
    body = "".join(
        [
            format_part('name="username"', "decoy"),
            format_part('name="file"; filename="a.txt"', "x" * 10**5) * 20,
            format_part(name_parameter, "alice"),
            "--b--\r\n",
        ]
    )
    response = post_body(data=body, content_type="multipart/form-data; boundary=b")
    assert response.status_code == 429
