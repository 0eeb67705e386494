"""Every link of every report, clicked in the three places where a report is read."""

from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

import pytest
from playwright.sync_api import expect

from tasks.pages import run_page
from tests.support.browser import open_tab
from tests.support.circuit import agreement_pairs, save_circuit
from tests.support.stack import tiny_request, tiny_study

KINDS = ["probe", "study", "patch"]


@pytest.fixture(scope="module")
def jobs(served):
    folder, client = served.data / "links", served.client
    jobs = {
        "probe": client.submit(**tiny_request(folder)),
        "study": client.study(**tiny_study(folder, ["a", "b"]), upload=False),
        "patch": client.patch(agreement_pairs(), model=save_circuit(folder / "circuit"), k=1),
    }
    for job in jobs.values():
        job.wait()
    return jobs


@pytest.fixture(scope="module")
def page():
    with open_tab() as tab:
        yield tab.page


def click_every_link(page, job, name="report.html"):
    """Each must stay in its page, open the job's page of that name, or download its file. Returns how many did."""
    start, clicked = page.url, 0
    # The links as the report was written, which say what each should lead to.
    written = page.evaluate(
        "html => [...new DOMParser().parseFromString(html, 'text/html').links].map(a => a.getAttribute('href'))",
        job.artifact(name).decode(),
    )
    assert page.locator("a[href]").count() == len(written)
    for position, address in enumerate(written):
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        link, target = page.locator("a[href]").nth(position), urljoin(name, unquote(address))
        if address.startswith("#"):
            link.click()
            expect(page.locator(":target")).to_have_count(1)
        elif address.endswith(".html"):
            link.click()
            page.wait_for_url(lambda url, target=target: unquote(urlsplit(url).path).endswith(target))
            expect(page.locator("h1")).to_have_count(1)
            clicked += click_every_link(page, job, target)
            page.goto(start)
        elif start.startswith(
            "file:"
        ):  # From a folder, the browser chooses whether to show a file or save it.
            with page.expect_request(lambda request, target=target: request.url.endswith(target)) as asked:
                link.click()
            assert Path(unquote(urlsplit(asked.value.url).path)).read_bytes() == job.artifact(target)
            page.goto(start)
        else:
            with page.expect_download() as download:
                link.click()
            assert download.value.path().read_bytes() == job.artifact(target)
        clicked += 1
    return clicked


@pytest.mark.parametrize("place", ["folder", "API"])
def test_every_link_works(jobs, page, tmp_path, place):
    clicked = {}
    for kind, job in jobs.items():
        if place == "folder":
            page.goto((job.download(tmp_path / kind) / "report.html").as_uri())
        else:
            page.goto(job.status().report_url)
        expect(page.locator("h1")).to_have_count(1)
        clicked[kind] = click_every_link(page, job)
    assert clicked["study"] >= 5


@pytest.mark.parametrize("kind", KINDS)
def test_mlflow_shows_each_report_with_no_link_since_none_would_work(served, jobs, page, tmp_path, kind):
    status, report = jobs[kind].status(), page.frame_locator("iframe")
    page.goto("about:blank")
    page.goto(status.mlflow_url)
    address = page.get_by_role("link", name="Report", exact=True).evaluate("link => link.href")
    assert address.endswith(run_page(status.experiment_id, status.run_id, "report.html"))
    page.goto(address)
    expect(report.locator("h1")).to_have_count(1, timeout=90_000)
    expect(report.locator("a")).to_have_count(0)
    if kind == "study":
        expect(report.get_by_text("(table.csv)").first).to_be_visible()
        report.get_by_text("(table.csv)").first.scroll_into_view_if_needed()
    page.screenshot(path=tmp_path / "page.png")
