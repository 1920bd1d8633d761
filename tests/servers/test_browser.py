"""The dashboard and the refusal pages in Chromium, under a strict Content-Security-Policy."""

import re
import time

from playwright.sync_api import expect

from tests.harness.admin_client import DASHBOARD_PATH
from tests.harness.app_servers import wait_for_rule_propagation
from tests.harness.browser import REFRESH_TIMEOUT_MS, assert_accessible
from tests.harness.processes import wait_until


def test_operator_starts_maintenance_shares_a_bypass_link_and_ends_it(browser):
    page = browser.open_dashboard()
    visitor_page = browser.open_page()
    bypass_page = browser.open_page()
    assert_accessible(page)
    page.get_by_label("Message for visitors").fill("Moving house")
    page.get_by_role("button", name="Start maintenance").click()
    expect(page.get_by_text("The site is in maintenance")).to_be_visible()
    assert_accessible(page)
    wait_for_rule_propagation()
    for color_scheme in ("light", "dark"):
        visitor_page.emulate_media(color_scheme=color_scheme)
        assert visitor_page.goto("/a/").status == 503
        assert_accessible(visitor_page, "html")
    expect(visitor_page.get_by_text("Moving house")).to_be_visible()
    expect(visitor_page.locator("body")).to_have_css("display", "grid")

    page.locator(".ra-window").get_by_role("link", name="manual").click()
    page.fill("#id_message", "half typed")
    page.get_by_role("button", name="Make a bypass link").click()
    expect(page.locator("#ra-bypass-link")).to_be_visible()
    expect(page.locator("#id_message")).to_have_value("half typed")
    assert_accessible(page, ".ra")
    wait_for_rule_propagation()
    assert bypass_page.goto(page.locator("#ra-bypass-link").inner_text()).status == 200
    assert visitor_page.goto("/a/").status == 503
    page.get_by_role("button", name="Revoke the bypass link").click()
    wait_until(lambda: bypass_page.goto("/a/").status == 503)

    page.goto(DASHBOARD_PATH)
    page.get_by_role("button", name="End now").click()
    expect(page.get_by_text("The site is open")).to_be_visible()
    wait_until(lambda: visitor_page.goto("/a/").status == 200)


def test_maintenance_page_reloads_when_the_window_ends(browser, site):
    page = browser.open_page()
    site.run_command("maintenance", "on", "--for", "5s")
    wait_for_rule_propagation()
    assert page.goto("/a/").status == 503
    expect(page.locator("body")).to_have_text("view", timeout=REFRESH_TIMEOUT_MS)


def test_maintenance_page_reloads_when_its_url_has_a_fragment(browser, site):
    page = browser.open_page()
    site.run_command("maintenance", "on", "--for", "4s")
    wait_for_rule_propagation()
    page.goto("/a/?x=1#prices")
    expect(page.locator("h1")).to_have_text("Down for maintenance")
    expect(page.locator("body")).to_have_text("view", timeout=REFRESH_TIMEOUT_MS)


def test_operator_adds_a_limit_filters_its_refusals_and_unblocks_a_client(browser):
    def get_statuses(count, *, address):
        return browser.server.get_sequential_statuses(count, "/api/x/", X_Forwarded_For=address)

    page = browser.open_dashboard()
    page.get_by_role("link", name="Limit an API").click()
    page.fill("#id_rate", "2 per hour")
    expect(page.locator("#ra-summary")).to_contain_text("up to 2 in any 1 hour")
    page.click("[name=_save]")
    page.goto(DASHBOARD_PATH)
    page.mouse.move(0, 0)
    page.get_by_label("Message for visitors").fill("half typed")
    wait_for_rule_propagation()

    assert get_statuses(7, address="192.0.2.1") == [200] * 2 + [429] * 5
    assert get_statuses(4, address="192.0.2.2") == [200] * 2 + [429] * 2
    expect(page.locator("#ra-total")).to_have_text("7", timeout=15_000)
    expect(page.get_by_label("Message for visitors")).to_have_value("half typed")
    for color_scheme, width in (("dark", 390), ("light", 1280)):
        page.emulate_media(color_scheme=color_scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_timeout(400)  # for the admin's colour transitions to finish
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert_accessible(page)

    page.get_by_role("link", name="Pause").click()
    page.locator("#ra-rankings").get_by_role("link", name="192.0.2.1").press("Enter")
    expect(page.locator("#ra-causes")).to_contain_text("192.0.2.1 has used up 2/h")
    assert_accessible(page)
    page.get_by_role("link", name="Show on the dashboard").click()
    expect(page.locator("#ra-total")).to_have_text("5")
    page.locator(".ra-chart a").last.click()
    expect(page).to_have_url(re.compile("from=.*client=ip|client=ip.*from="))
    assert_accessible(page)
    page.get_by_role("button", name="Unblock").first.click()
    time.sleep(0.3)  # for the other worker's cached refusal to expire
    assert get_statuses(1, address="192.0.2.1") == [200]
    assert get_statuses(1, address="192.0.2.2") == [429]

    page.get_by_role("link", name="Try a request").click()
    page.get_by_label("Path").fill("/api/x/")
    page.get_by_label("Address").fill("192.0.2.2")
    page.get_by_role("button", name="Try it").click()
    expect(page.locator("#ra-verdict")).to_contain_text("Refused with 429")
    assert_accessible(page)


def test_dashboard_works_without_javascript(browser):
    page = browser.open_dashboard(java_script_enabled=False)
    page.get_by_role("button", name="Start maintenance").click()
    page.get_by_role("button", name="+15 min").click()
    page.get_by_role("button", name="End now").click()
    expect(page.get_by_text("Ended maintenance.")).to_be_visible()


def test_every_button_is_inside_the_viewport_on_a_laptop_and_a_phone(browser, site):
    long_name = "A limit with a long name " * 3
    site.create_rate_limit("1/h", name=long_name, key="header:X-Key", paths="/api/*")
    site.create_rate_limit("1/h", name="dry run", observe_only=True)
    wait_for_rule_propagation()
    browser.server.get_sequential_statuses(
        4, "/api/orders/1/", X_Key="k", X_Forwarded_For="2001:db8:aaaa:bbbb:cccc::1"
    )
    page = browser.open_dashboard()
    page.mouse.move(0, 0)
    unblock_buttons = page.get_by_role("button", name="Unblock")
    expect(unblock_buttons).not_to_have_count(0, timeout=REFRESH_TIMEOUT_MS)
    linked_urls = [
        page.get_by_role("link", name=link_text).first.get_attribute("href")
        for link_text in ("Details", "Choose a number")
    ]
    for url in (DASHBOARD_PATH, *linked_urls):
        for width in (1280, 1024, 360):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(url)
            for button in page.locator(".ra-button").all():
                if box := button.bounding_box():
                    assert box["x"] + box["width"] <= width, url
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert_accessible(page)
