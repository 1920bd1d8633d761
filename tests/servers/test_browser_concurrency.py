"""The admin in Chromium, while a second operator, another host or a refresh changes its state."""

import pytest
from playwright.sync_api import expect

from tests.harness.admin_client import DASHBOARD_PATH
from tests.harness.app_servers import Gunicorn
from tests.harness.browser import REFRESH_TIMEOUT_MS, Browser, submit_login_form
from tests.harness.processes import wait_until
from tests.servers.backends import POSTGRES_ONLY, POSTGRES_REDIS
from tests.site.settings import MIDDLEWARE


def create_windows(site, *names):
    for name in names:
        site.create_window(name=name, paths=f"/{name.lower()}/")


def get_active_window_names(site):
    code = "print(*[window for window in MaintenanceWindow.objects.all() if window.is_active])"
    return site.run_python(code).split()


def locate_window_row(page, name):
    return page.locator(".ra-window").filter(has=page.get_by_role("link", name=name, exact=True))


def locate_end_button(page, window_name):
    return locate_window_row(page, window_name).get_by_role("button", name="End now")


def test_refresh_keeps_the_keyboard_focus_on_the_same_button(browser, site):
    create_windows(site, "B", "C")
    page = browser.open_dashboard()
    page.mouse.move(0, 0)
    locate_end_button(page, "C").focus()
    create_windows(site, "A")
    expect(locate_window_row(page, "A")).to_be_visible(timeout=REFRESH_TIMEOUT_MS)
    page.keyboard.press("Enter")
    expect(page.get_by_text("“C”: Ended maintenance.")).to_be_visible()
    assert get_active_window_names(site) == ["A", "B"]


def test_refresh_is_deferred_with_a_notice_while_the_pointer_is_over_a_button(browser, site):
    create_windows(site, "A", "B", "C")
    page = browser.open_dashboard()
    other_page = browser.open_dashboard()
    button = locate_end_button(page, "B")
    button.hover()
    initial_box = button.bounding_box()
    locate_end_button(other_page, "A").click()
    expect(page.locator("#ra-held")).to_be_visible(timeout=REFRESH_TIMEOUT_MS)
    assert button.bounding_box() == initial_box

    page.mouse.move(0, 0)
    expect(locate_window_row(page, "A")).to_have_count(0)
    expect(page.locator("#ra-held")).to_be_hidden()


def test_status_refreshes_while_the_operator_types_and_is_marked_stale_when_it_cannot(browser):
    page = browser.open_dashboard()
    other_page = browser.open_dashboard()
    page.get_by_text("Location").click()
    page.get_by_label("Message for visitors").fill("half typed")
    page.mouse.move(0, 0)
    other_page.get_by_label("What closes").select_option("read_only")
    other_page.get_by_role("button", name="Start maintenance").click()
    status = page.locator("#ra-status")
    expect(status).to_contain_text("The site is read-only", timeout=REFRESH_TIMEOUT_MS)
    expect(status.locator("details")).to_have_attribute("open", "")
    page.get_by_role("button", name="Start maintenance").click()
    expect(page.get_by_text("It replaces “manual”")).to_be_visible()
    expect(page.get_by_text("half typed")).to_be_visible()

    unanswered_routes = []
    other_page.route(f"**{DASHBOARD_PATH}", lambda route: unanswered_routes.append(route))
    expect(other_page.locator("#ra-stale")).to_be_visible(timeout=REFRESH_TIMEOUT_MS)
    for route in unanswered_routes:
        route.abort()
    other_page.close()
    browser.errors.clear()  # Chromium logs the aborted requests


def test_double_click_extends_once_and_a_stale_form_does_not_undo_it(browser, site):
    site.run_command("maintenance", "on", "--for", "1h")
    page = browser.open_dashboard()
    other_page = browser.open_dashboard()
    locate_window_row(page, "manual").get_by_role("link").click()
    page.fill("#id_message", "Mine")
    other_page.get_by_role("button", name="+1 hour").dblclick()
    expect(other_page.get_by_text("Extended maintenance by 1 hour")).to_have_count(1)
    page.click("[name=_save]")
    message, remaining_hours = site.run_python("""
        import time
        window = MaintenanceWindow.objects.get()
        print(window.message, round((window.ends_at.timestamp() - time.time()) / 3600))
    """).split()
    assert message == "Mine"
    assert remaining_hours == "2"


def test_preset_asks_before_it_discards_typed_input(browser):
    page = browser.open_dashboard()
    page.goto("/admin/ra_django/ratelimit/add/")
    page.get_by_role("link", name="Scanners").click()
    page.fill("#id_name", "half typed")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("link", name="AI crawlers").click()
    expect(page.locator("#id_name")).to_have_value("half typed")


def test_enter_asks_for_confirmation_and_an_expired_session_changes_nothing(browser, site):
    page = browser.open_dashboard()
    page.get_by_label("Message for visitors").press("Enter")
    expect(page.get_by_role("heading", name="Close the whole site now?")).to_be_visible()
    page.context.clear_cookies(name="sessionid")
    page.get_by_role("button", name="Start maintenance").click()
    submit_login_form(page)
    expect(page.get_by_text("Nothing was done")).to_be_visible()
    expect(page.get_by_text("The site is open")).to_be_visible()
    assert get_active_window_names(site) == []


@pytest.mark.parametrize("backends", [POSTGRES_REDIS, POSTGRES_ONLY], ids=str)
def test_operator_finds_and_unblocks_a_client_that_another_host_refused(
    chromium, create_hosts, start_app_server, backends
):
    hosts = create_hosts(
        2,
        backends,
        MIDDLEWARE=["whitenoise.middleware.WhiteNoiseMiddleware", *MIDDLEWARE],
        WHITENOISE_USE_FINDERS=True,
    )
    hosts[0].create_rate_limit("3/h", key="header:X-Key", penalty="1d", paths="/a/")
    admin_server, api_server = (
        start_app_server(host, Gunicorn(workers=2, threads=4)) for host in hosts
    )
    for api_key in ("SECRET", "other"):
        assert api_server.get_sequential_statuses(6, X_Key=api_key) == [200] * 3 + [429] * 3
    wait_until(lambda: hosts[0].get_refusal_count() == 6)

    with Browser(chromium, admin_server) as browser:
        page = browser.open_dashboard()
        page.get_by_role("searchbox", name="Address, username or API key").fill("SECRET")
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#ra-causes")).to_contain_text("has a penalty under “limit”")
        expect(page.locator("#ra-allowances")).to_contain_text("3 of 3/h")
        page.locator("#ra-causes").get_by_role("button").click()
        expect(page.locator("#ra-causes")).to_contain_text("No limit or block")
    wait_until(lambda: api_server.get(X_Key="SECRET").status == 200, timeout=5)
    assert api_server.get(X_Key="other").status == 429
