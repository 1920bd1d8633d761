"""Chromium, driven by Playwright."""

import re
from contextlib import closing, contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

from tests.harness.admin_client import DASHBOARD_PATH, OPERATOR_PASSWORD, OPERATOR_USERNAME
from tests.harness.processes import find_program

# How long to wait for a page that refreshes itself.
REFRESH_TIMEOUT_MS = 10_000
CHROMIUM_OPTIONS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]


@contextmanager
def launch_chromium():
    executable = find_program("chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_OPTIONS)
        with closing(chromium):
            yield chromium


class Browser:
    """Opens pages of `server`. As a context manager, it fails on exit if a page had an error."""

    def __init__(self, chromium, server):
        self.server = server
        self.errors = []
        self._chromium = chromium

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for context in self._chromium.contexts:
            context.close()
        assert self.errors == []

    def open_page(self, **context_options):
        """Return a blank page that shares no cookies with other pages."""
        page = self._chromium.new_context(base_url=self.server.url, **context_options).new_page()
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", self._record_console_error)
        return page

    def open_dashboard(self, **context_options):
        """Return a new page that shows the dashboard, logged in as the operator."""
        page = self.open_page(**context_options)
        page.goto(DASHBOARD_PATH)
        submit_login_form(page)
        return page

    def _record_console_error(self, message):
        # Chromium logs each 429 and 503 as an error, but the tests expect those responses.
        if message.type == "error" and not re.search("status of (429|503)", message.text):
            self.errors.append(f"{message.text} at {message.location}")


def submit_login_form(page):
    page.fill("#id_username", OPERATOR_USERNAME)
    page.fill("#id_password", OPERATOR_PASSWORD)
    page.click("[type=submit]")


def assert_accessible(page, selector="#content"):
    """Run axe on `selector`. The default excludes the parts of an admin page that are Django's."""
    # axe's preloading would violate the Content-Security-Policy.
    results = Axe().run(page, context=selector, options={"preload": False})
    serious_violations = [
        f"{violation['id']}: {violation['nodes'][0]['html']}"
        for violation in results.response["violations"]
        if violation["impact"] in ("serious", "critical")
    ]
    assert serious_violations == []
