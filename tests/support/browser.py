"""A real headless browser: the system's Chromium, driven by playwright."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from playwright.sync_api import Page, sync_playwright

from tests.support.requirements import program
from tests.support.secrets import PASSWORD


@dataclass
class Tab:
    page: Page
    requests: list[str] = field(default_factory=list)
    """Every URL that the page asked for."""
    errors: list[str] = field(default_factory=list)
    """Uncaught script errors."""


@contextmanager
def open_tab(width=1400, height=1000, logged_in=True):
    """A blank tab in a new browser, which can resolve no name: a page that needs a CDN breaks."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"],
        )
        try:
            login = {"username": "dimprobe", "password": PASSWORD} if logged_in else None
            tab = Tab(browser.new_page(viewport={"width": width, "height": height}, http_credentials=login))
            tab.page.set_default_timeout(90_000)
            tab.page.on("request", lambda request: tab.requests.append(request.url))
            tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
            yield tab
        finally:
            browser.close()
