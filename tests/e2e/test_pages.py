"""What a user sees in a browser. The screenshots stay in pytest's folder."""

import re
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect

from tests.support.api import App
from tests.support.browser import open_tab
from tests.support.jobs import runs_of
from tests.support.servers import wait_for
from tests.support.stack import helper_of, tiny_request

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


@contextmanager
def worker_held(served):
    """Meanwhile its next job starts, and gets no further."""
    runner = helper_of(served.pid, "tasks.worker.job_process")
    runner.suspend()
    try:
        yield
    finally:
        runner.resume()


def open_run(page, job):
    page.goto("about:blank")  # MLflow would show what it fetched before.
    page.goto(wait_for(lambda: job.status().mlflow_url, "the job's run"))
    expect(page.get_by_text("Run ID")).to_be_visible(**PATIENCE)


def printed_link(served, name):
    """One of the links that `serve` prints, which log in."""
    return re.search(rf"(?m)^{name} +(\S+)", served.output())[1]


def follow(page, link):
    """A description's links open another tab."""
    page.goto(page.get_by_role("link", name=link).evaluate("link => link.href"))


def test_the_docs_page_needs_no_other_server_and_can_send_a_request(served, tab, tmp_path):
    tab.page.goto(printed_link(served, "API"))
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


def test_the_report_shows_its_figures_in_an_origin_of_its_own(paper_job, tab):
    assert tab.page.goto(paper_job.link().partition("?")[0]).status == 401
    expect(tab.page.locator("body")).to_contain_text("This server needs its token")
    tab.page.goto(paper_job.link())
    expect(tab.page.locator("h1")).to_contain_text("UD_Lithuanian")
    assert tab.page.evaluate("window.origin") == "null"
    assert tab.page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") >= 1


def test_a_finished_run_opens_in_mlflow_with_its_report(paper_job, tab, tmp_path):
    tab.page.goto(paper_job.status().mlflow_url)
    expect(tab.page.get_by_text("Finished").first).to_be_visible(**PATIENCE)
    expect(tab.page.get_by_text("lbnmi/Case/layer 12").first).to_be_visible(**PATIENCE)
    tab.page.screenshot(path=tmp_path / "run.png")
    follow(tab.page, "Report")
    expect(tab.page.frame_locator("iframe").locator("h1")).to_contain_text("UD_Lithuanian", **PATIENCE)


def test_the_address_that_serve_prints_lists_the_runs(served, paper_job, tab):
    tab.page.goto(printed_link(served, "MLflow"))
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
    follow(tab.page, "LBNMI curves")
    assert_curves(tab.page, 3)


def test_a_run_shows_from_its_start_and_a_result_before_its_job_ends(served, tab, tmp_path, monkeypatch):
    request, page = tiny_request(tmp_path), tab.page
    result_links = page.get_by_role("link", name="tiny · Number")
    second_worker = App(tmp_path, DIMPROBE_HOME=served.home, DIMPROBE_LEASE_SECONDS="600")
    succeed = second_worker.backend.leases.succeed

    def look_and_succeed(lease, outcome):
        mlflow = MlflowClient(served.mlflow_url)
        (child,) = wait_for(lambda: runs_of(mlflow, job.id)[1], "the result's run")
        open_run(page, job)
        expect(result_links).to_have_count(1, **PATIENCE)
        expect(page.get_by_text("Running").first).to_be_visible()
        page.screenshot(path=tmp_path / "running.png")
        succeed(lease, outcome)
        assert job.results().results[0].run_id == child.info.run_id

    with worker_held(served), closing(second_worker.backend):
        held = served.client.submit(**request)
        open_run(page, held)
        expect(page.get_by_text("Running").first).to_be_visible()
        expect(result_links).to_have_count(0)

        job = served.client.submit(**request)
        monkeypatch.setattr(second_worker.backend.leases, "succeed", look_and_succeed)
        second_worker.run(job.id)
    held.wait()


def test_runs_that_differ_in_one_option_differ_in_name(served, tab, tmp_path):
    usual = "sample · bert-base-multilingual-cased"
    with worker_held(served):
        served.client.submit(**tiny_request(tmp_path))
        jobs = {
            f"{usual} · k=7": served.client.submit("sample", k=7),
            f"{usual} · k=7, estimator=map": served.client.submit("sample", k=7, estimator="map"),
            f"{usual} · pooling=first, k=7": served.client.submit("sample", k=7, pooling="first"),
            "my own words": served.client.submit("sample", k=7, name="my own words"),
            f"study · {usual} · k=7": served.client.study(datasets=["sample"], k=7),
        }
        for job in jobs.values():
            job.cancel()
    wait_for(lambda: all(job.status().tracking == "logged" for job in jobs.values()), "their runs")
    tab.page.goto(printed_link(served, "MLflow"))
    for name in jobs:
        expect(tab.page.get_by_role("link", name=name, exact=True)).to_be_visible(**PATIENCE)


def test_a_study_shows_what_ran_in_order_and_links_each_run_to_its_report(served, tab, tmp_path):
    request, page = tiny_request(tmp_path), tab.page
    treebank, vectors = request.pop("dataset"), request.pop("model")
    del request["estimator"]
    models = [{"model": vectors, "name": name} for name in ("planted", "twin")]
    with worker_held(served):
        study = served.client.study(
            datasets=[treebank], models=models, estimators=["blend", "map"], **request
        )
        open_run(page, study)
        expect(page.get_by_text("Running").first).to_be_visible()
    results = study.wait().results

    open_run(page, study)
    expect(page.get_by_role("heading", name="study · tiny · planted, twin · blend, map")).to_be_visible()
    newest_first = ["twin, map", "planted, map", "twin, blend", "planted, blend"]
    children = page.get_by_role("link", name="tiny · Number")
    expect(children).to_contain_text(newest_first, **PATIENCE)
    expect(page.get_by_role("row", name="estimators")).to_contain_text('["blend", "map"]')
    expect(page.get_by_role("cell", name="estimator", exact=True)).to_have_count(0)
    expect(page.get_by_role("status", name="dimprobe.ending")).to_contain_text("succeeded")
    expect(page.get_by_role("status", name="dimprobe.error")).to_have_count(0)
    page.get_by_role("link", name="NMI curves of every result", exact=True).scroll_into_view_if_needed()
    page.screenshot(path=tmp_path / "study.png")

    follow(page, "tiny · planted, map · Number")
    expect(page.get_by_role("heading", name="tiny · Number · planted, map")).to_be_visible(**PATIENCE)
    expect(page.get_by_text(f"tiny ({results[2].data_hash[:8]})")).to_be_visible()
    expect(page.get_by_role("status", name="model", exact=True)).to_contain_text("tiny.npy")
    follow(page, "Report")
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text("tiny", **PATIENCE)
    expect(page.get_by_text("3-tiny-planted-map").first).to_be_visible()


def test_the_docs_page_shows_a_picture_and_downloads_a_pdf_whole(served, tab):
    job = served.client.submit(**tiny_request(served.data / "pages"), upload=False)
    job.wait()
    tab.page.goto(printed_link(served, "API"))
    operation = tab.page.locator("[id$='-probes_artifact']")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_placeholder("id").fill(job.id)
    picture, document = (
        next(name for name in job.artifacts() if name.endswith(end)) for end in (".png", ".pdf")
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
    assert download.value.path().read_bytes() == job.artifact(document)
