"""A new home, with nothing set, lets its owner in and nobody else."""

import json
import re
import stat
import subprocess

import pytest
import requests
from playwright.sync_api import expect

from service.client import Client, ServiceError
from tasks.config import ApiAccess, Config
from tests.support.browser import open_tab
from tests.support.secrets import SECRETS
from tests.support.served import Serve, assert_behind_login
from tests.support.servers import wait_for
from tests.support.stack import DIMPROBE, tiny_request


def test_only_the_owner_gets_in(tmp_path, monkeypatch):
    for name in SECRETS:
        monkeypatch.delenv(name)

    with Serve(tmp_path) as serve:
        secrets = serve.home / "secrets.json"
        monkeypatch.setenv("DIMPROBE_HOME", str(tmp_path / "another home"))
        assert stat.S_IMODE(secrets.stat().st_mode) == 0o600
        assert_behind_login(serve.mlflow_url, json.loads(secrets.read_text())["mlflow_password"])
        with pytest.raises(ServiceError, match="dimprobe secrets"):
            list(Client(serve.url).jobs())

        monkeypatch.setenv("DIMPROBE_HOME", str(serve.home))
        job = Client(serve.url, quiet=True).submit(**tiny_request(tmp_path), name="The owner's run")
        job.wait()
        run_page = wait_for(lambda: job.status().mlflow_url, "the job's run")
        listed = subprocess.run(
            [*DIMPROBE, "status", "--url", serve.url], capture_output=True, text=True, check=True
        )
        assert job.id[:8] in listed.stdout

        links = dict(re.findall(r"(?m)^(API|MLflow) +(\S+)", serve.output()))
        with open_tab(logged_in=False) as tab:
            page = tab.page
            page.goto(job.last_status.report_url)
            expect(page.locator("h1")).to_have_count(1)

            page.goto(links["API"])
            page.locator(".opblock-get", has=page.locator('[data-path="/api/v1/jobs"]')).click()
            page.get_by_role("button", name="Try it out").click()
            with page.expect_response(re.compile("/api/v1/jobs")) as answer:
                page.get_by_role("button", name="Execute").click()
            assert job.id in answer.value.text()
            assert "token" not in page.url

            page.goto(links["MLflow"])
            expect(page.get_by_text("The owner's run").first).to_be_visible(timeout=90_000)
            page.goto(run_page)
            expect(page.get_by_role("link", name="Report", exact=True)).to_be_visible(timeout=90_000)
        assert requests.get(f"{serve.url}/api/v1/jobs", timeout=60).status_code == 401


def test_the_homes_token_is_sent_to_no_other_machine(tmp_path):
    Config(home=tmp_path, token=None, mlflow_password=None).with_secrets()
    access = ApiAccess(home=tmp_path, token=None)
    assert (
        access.token_for("http://localhost:8000")
        == json.loads((tmp_path / "secrets.json").read_text())["token"]
    )
    assert access.token_for("http://lab.example:8000") is None
