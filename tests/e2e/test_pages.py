"""What a user sees in a browser. The screenshots stay in pytest's folder."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from service.client import Client
from tests.support.api import App, serving
from tests.support.browser import open_tab
from tests.support.servers import wait_for
from tests.support.stack import helper_of, tiny_request, tiny_study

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
    tab.page.goto(paper_job.last_status.mlflow_url.replace("?", "/artifacts/report.html?"))
    expect(tab.page.frame_locator("iframe").locator("h1")).to_contain_text("UD_Lithuanian", **PATIENCE)


def test_the_address_that_serve_prints_lists_the_runs(served, paper_job, tab):
    tab.page.goto(re.search(r"^Runs +(\S+)", served.output(), re.MULTILINE)[1])
    expect(tab.page.get_by_text("UD_Lithuanian · bert-base").first).to_be_visible(**PATIENCE)
    expect(tab.page.get_by_role("link", name="Runs", exact=True)).to_be_visible()


def test_the_comparison_link_opens_mlflows_comparison(served, paper_job, tab):
    tab.page.goto(served.client.compare([paper_job]).mlflow_url)
    expect(tab.page.get_by_text("Comparing 3 Runs").first).to_be_visible(**PATIENCE)


def assert_curves(page, count):
    expect(page.get_by_text(f"Comparing {count} Runs")).to_be_visible(**PATIENCE)
    expect(page.locator(".js-plotly-plot .scatterlayer .trace").nth(count - 1)).to_be_attached(**PATIENCE)
    expect(page.get_by_role("radio", name="Step")).to_be_checked()


def test_the_status_the_description_and_a_comparison_each_link_to_the_curves(
    served, paper_job, tab, tmp_path
):
    status = paper_job.status()
    assert served.client.compare([paper_job]).curves_url == status.curves_url
    tab.page.goto(status.curves_url)
    assert_curves(tab.page, 3)
    tab.page.screenshot(path=tmp_path / "curves.png")

    tab.page.goto(status.mlflow_url)
    result = paper_job.results().results[0]
    row = tab.page.locator(
        "tr", has=tab.page.get_by_role("cell", name=f"{result.attribute} · layer 12", exact=True)
    )
    expect(row.first).to_contain_text(f"{result.curves.lba[-1]:.3f}", **PATIENCE)
    row.first.scroll_into_view_if_needed()
    tab.page.screenshot(path=tmp_path / "description.png")
    tab.page.goto(tab.page.get_by_role("link", name="LBNMI curves").evaluate("link => link.href"))
    assert_curves(tab.page, 3)


def test_a_study_shows_in_mlflow_while_it_runs_and_its_runs_link_to_their_reports(served, tab, tmp_path):
    request = tiny_request(tmp_path)
    inputs = {
        "datasets": [request.pop("treebank")],
        "models": [{"model": request.pop("model"), "name": "planted"}],
    }
    runner = helper_of(served.pid, "tasks.worker.runner")
    runner.suspend()
    try:
        study = served.client.study(name="two ways", estimators=["pooled", "map"], **inputs, **request)
        tab.page.goto(wait_for(lambda: study.status().mlflow_url, "the study's run"))
        expect(tab.page.get_by_text("Running").first).to_be_visible(**PATIENCE)
    finally:
        runner.resume()
    results = study.wait().results

    tab.page.goto(study.last_status.mlflow_url.replace(study.last_status.run_id, results[1].run_id))
    expect(tab.page.get_by_text("Number · layer 0 · tiny · planted, map").first).to_be_visible(**PATIENCE)
    expect(tab.page.get_by_text(f"tiny ({results[1].data_hash[:8]}").first).to_be_visible()
    tab.page.screenshot(path=tmp_path / "child.png")
    tab.page.goto(tab.page.get_by_role("link", name="Report", exact=True).evaluate("link => link.href"))
    expect(tab.page.frame_locator("iframe").locator("h1")).to_contain_text("tiny", **PATIENCE)
    expect(tab.page.get_by_text("2-tiny-planted-map").first).to_be_visible()


def test_the_docs_page_shows_a_picture_and_downloads_a_pdf_whole(served, tab):
    study = served.client.study(**tiny_study(served.data / "pages", ["a"]), upload=False)
    study.wait()
    tab.page.goto(f"{served.url}/docs")
    operation = tab.page.locator("[id$='-studies_artifact']")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_placeholder("id").fill(study.id)
    picture, document = (
        next(name for name in study.artifacts() if name.endswith(end)) for end in (".png", ".pdf")
    )

    operation.get_by_placeholder("name").fill(picture)
    operation.get_by_role("button", name="Execute").click()
    assert operation.locator(".live-responses-table img").evaluate(
        "image => image.decode().then(() => image.width)"
    )

    operation.get_by_placeholder("name").fill(document)
    operation.get_by_role("button", name="Execute").click()
    with tab.page.expect_download() as download:
        operation.get_by_role("link", name="Download file").click()
    assert download.value.suggested_filename == Path(document).name
    assert download.value.path().read_bytes() == study.artifact(document)


def test_a_signed_link_opens_a_report_behind_a_token(served, paper_job, tab, tmp_path):
    guarded = App(tmp_path, DIMPROBE_HOME=served.home, DIMPROBE_TOKEN="the-token-of-this-test")
    with closing(guarded.backend), serving(guarded.flask) as url:
        link = Client(url, "the-token-of-this-test").job(paper_job.id).link()
        assert tab.page.goto(link.partition("?")[0]).status == 401
        tab.page.goto(link)
        expect(tab.page.locator("h1")).to_contain_text("UD_Lithuanian")
