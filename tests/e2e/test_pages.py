"""What a user sees in a browser. The screenshots stay in pytest's folder."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_tab

PATIENCE = {"timeout": 90_000}


@pytest.fixture(scope="module")
def browser():
    with open_tab() as opened:
        yield opened


@pytest.fixture
def tab(browser, tmp_path):
    browser.requests.clear()
    browser.errors.clear()
    yield browser
    browser.page.screenshot(path=tmp_path / "page.png")


def test_the_docs_page_needs_no_other_server_and_can_send_a_request(served, tab, tmp_path):
    tab.page.goto(served.url)
    expect(tab.page.locator("h1.title, h2.title")).to_contain_text("dimprobe", **PATIENCE)
    tab.page.screenshot(path=tmp_path / "top.png")
    operation = tab.page.locator(".opblock", has_text="List jobs of every kind")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text("next_cursor", **PATIENCE)
    expect(tab.page.locator(".errors-wrapper")).to_have_count(0)
    assert tab.errors == []
    assert [url for url in tab.requests if not url.startswith((served.url, "data:", "blob:"))] == []


def test_the_report_shows_its_figures_in_an_origin_of_its_own(served, paper_job, tab):
    tab.page.goto(f"{served.url}/api/v1/probes/{paper_job.id}/artifacts/report.html")
    expect(tab.page.locator("h1")).to_contain_text("UD_Lithuanian")
    assert tab.page.evaluate("window.origin") == "null"
    assert tab.page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") >= 3


def test_a_finished_run_opens_in_mlflow_with_its_report(paper_job, tab, tmp_path):
    tab.page.goto(paper_job.status().mlflow_url)
    expect(tab.page.get_by_text("Finished").first).to_be_visible(**PATIENCE)
    expect(tab.page.get_by_text("lbnmi/Case/layer 12").first).to_be_visible(**PATIENCE)
    tab.page.screenshot(path=tmp_path / "run.png")
    tab.page.goto(f"{paper_job.last_status.mlflow_url}/artifacts/report.html")
    expect(tab.page.frame_locator("iframe").locator("h1")).to_contain_text("UD_Lithuanian", **PATIENCE)


def test_the_address_that_serve_prints_lists_the_runs(served, paper_job, tab):
    tab.page.goto(re.search(r"^Runs +(\S+)", served.output(), re.MULTILINE)[1])
    expect(tab.page.get_by_text("UD_Lithuanian · bert-base").first).to_be_visible(**PATIENCE)
    expect(tab.page.get_by_role("link", name="Runs", exact=True)).to_be_visible()


def test_the_comparison_link_opens_mlflows_comparison(served, paper_job, tab):
    tab.page.goto(served.client.compare([paper_job]).mlflow_url)
    expect(tab.page.get_by_text("Comparing 3 Runs").first).to_be_visible(**PATIENCE)
