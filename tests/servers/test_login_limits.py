"""Limits on failed logins, on real workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from ra_django.rules.username_folding import fold_username
from tests.harness.admin_client import OPERATOR_PASSWORD, OPERATOR_USERNAME
from tests.harness.app_servers import Gunicorn, Uvicorn
from tests.harness.http_client import get_retry_after, send_concurrent_requests
from tests.harness.processes import wait_until
from tests.servers.backends import (
    POSTGRES_DEFAULT,
    POSTGRES_FIXED_WINDOW,
    SQLITE_DEFAULT,
    SQLITE_REDIS,
)

LOGIN_PRESET = {"rate": "5/15m", "name": "Login", "key": "account", "address_rate": "30/15m"}
GUESS_COUNT = 48


def log_in(server, *, password=OPERATOR_PASSWORD, session=requests, address="198.51.100.1"):
    return session.post(
        f"{server.url}/sign-in/token/",
        data={"username": OPERATOR_USERNAME, "password": password},
        headers={"X-Forwarded-For": address},
    )


def send_concurrent_guesses(servers, *, address_count):
    def send_guess(index):
        address = f"198.51.100.{index % address_count}"
        return log_in(servers[index % len(servers)], password=f"guess {index}", address=address)

    with ThreadPoolExecutor(GUESS_COUNT) as executor:
        return list(executor.map(send_guess, range(GUESS_COUNT)))


@pytest.mark.parametrize(
    ("config", "backends", "host_count"),
    [
        (Gunicorn(workers=4), SQLITE_DEFAULT, 1),
        (Gunicorn(workers=4, threads=8), SQLITE_DEFAULT, 1),
        (Uvicorn(workers=4), SQLITE_DEFAULT, 1),
        (Gunicorn(workers=4), SQLITE_REDIS, 1),
        (Gunicorn(workers=2, threads=4), POSTGRES_DEFAULT, 2),
        (Gunicorn(workers=2, threads=4), POSTGRES_FIXED_WINDOW, 2),
    ],
    ids=str,
)
def test_only_five_concurrent_guesses_are_checked_and_a_known_device_can_log_in(
    create_hosts, start_app_server, exit_stack, tmp_path, config, backends, host_count
):
    password_check_log = tmp_path / "password-checks"
    hosts = create_hosts(
        host_count,
        backends,
        PASSWORD_CHECK_LOG=str(password_check_log),
        AUTHENTICATION_BACKENDS=[
            "ra_django.auth.SignInGuard",
            "tests.site.login_views.SlowBackend",
        ],
    )
    hosts[0].create_rate_limit(**LOGIN_PRESET)
    servers = [start_app_server(host, config) for host in hosts]
    for server in servers:
        server.warm_up()
    assert [log_in(servers[0]).status_code for _ in range(12)] == [200] * 12
    known_device = exit_stack.enter_context(requests.Session())
    log_in(servers[0], session=known_device)

    for address_count in (1, GUESS_COUNT):
        password_check_log.write_text("")
        responses = send_concurrent_guesses(servers, address_count=address_count)
        assert len(password_check_log.read_text()) == 5
        assert sorted(response.status_code for response in responses) == [400] * 5 + [429] * 43
        refusals = [response for response in responses if response.status_code == 429]
        assert min(map(get_retry_after, refusals)) > 0

        unknown_device_response = log_in(servers[-1])
        assert unknown_device_response.status_code == 429
        assert 850 < get_retry_after(unknown_device_response) <= 900
        assert log_in(servers[-1], session=known_device, address="198.51.100.0").status_code == 200

        hosts[0].run_command("limits", "unblock", OPERATOR_USERNAME)
        for server in servers:
            wait_until(lambda server=server: log_in(server).status_code == 200, timeout=5)


def test_limit_on_failures_admits_concurrent_successes_and_starts_one_penalty(
    site, start_app_server
):
    site.create_rate_limit("2/h", counts="failures", penalty="2h, 1d")
    server = start_app_server(site, Gunicorn(workers=4, threads=13))
    responses = send_concurrent_requests(server.port, 50, threads=50)
    assert {response.status for response in responses} == {200}
    assert server.get_sequential_statuses(2, "/missing/") == [404, 404]
    for refusal in send_concurrent_requests(server.port, 50, threads=50):
        assert 7190 <= get_retry_after(refusal) <= 7200


def get_collation_weights(mariadb, collation):
    """Return each character of the first two Unicode planes, with its sort key."""
    from MySQLdb import connect

    with connect(host="127.0.0.1", port=mariadb.port, user="root", database="test") as connection:
        character = "CONVERT(CHAR(seq USING utf32) USING utf8mb4)"
        cursor = connection.cursor()
        cursor.execute(
            f"SELECT seq, WEIGHT_STRING({character} COLLATE utf8mb4_{collation})"
            " FROM seq_0_to_131071 WHERE seq NOT BETWEEN 55296 AND 57343"  # omits the surrogates
        )
        return {chr(code_point): weight for code_point, weight in cursor.fetchall()}


@pytest.mark.parametrize(
    "collation", ["general_ci", "unicode_ci", "unicode_520_ci", "uca1400_ai_ci"]
)
def test_username_that_mariadb_equates_with_an_ascii_username_folds_to_it(mariadb, collation):
    weights = get_collation_weights(mariadb, collation)
    ascii_by_weight = {
        weights[character]: character for character in "abcdefghijklmnopqrstuvwxyz0123456789@.+-_"
    }
    mismatches = {}
    for character, weight in weights.items():
        # A sort key has two bytes for each character that it expands to.
        expansion = [
            ascii_by_weight.get(weight[offset : offset + 2]) for offset in range(0, len(weight), 2)
        ]
        if None in expansion:
            continue
        ascii_text = "".join(expansion)
        if fold_username(f"x{character}x") != fold_username(f"x{ascii_text}x"):
            mismatches[character] = ascii_text
    assert mismatches == {}
