"""Cards by route, client and command, for results of this release and of earlier ones."""

import json
import shutil

import pytest
from click.testing import CliRunner

import probing
from service.cli import main
from service.client import Client
from tests.compatibility.write_home import HOMES
from tests.support.api import App, serving
from tests.support.models import save_tiny_model
from tests.support.stack import TELLING_DIMENSION


@pytest.mark.parametrize("archive", sorted(HOMES.iterdir()), ids=lambda archive: archive.stem)
def test_a_released_job_gets_its_cards(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path / "home")
    app = App(tmp_path)
    with serving(app.flask) as url:
        client = Client(url, quiet=True)
        # The oldest, whose inputs are uploads.
        *_, probe = (
            job
            for job in client.jobs()
            if (job.last_status.kind, job.last_status.state) == ("probe", "succeeded")
            and not job.last_status.parent_id
        )
        job = client.cards(probe)
        app.run(job.id)
        (result,), (stored,) = job.results().results, probe.results().results
        assert [card.name for card in result.cards] == stored.dimension_names
        assert (result.cards[0].name, result.cards[0].auroc > 0.9) == (str(TELLING_DIMENSION), True)
        assert result.cards[0].highest[0].form in job.artifact("report.html").decode()
        assert job.csv() == job.artifact("cards.csv").decode()
    app.backend.close()


def test_the_command_makes_cards_with_a_run_or_later_from_its_folder(tmp_path, monkeypatch):
    def dimprobe(*arguments):
        done = CliRunner().invoke(main, list(arguments), env={"DIMPROBE_HOME": str(tmp_path / "home")})
        assert done.exit_code == 0, done.output
        return done.stdout

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.csv").write_text("text\nthe dog sees\ncats see birds\n")
    model = save_tiny_model(tmp_path / "model", "gpt2")
    request = [
        "sample",
        "--model",
        model,
        "--attribute",
        "Tense",
        "--layer",
        "3",
        "-k",
        "2",
        "--card-corpus",
        "other.csv",
    ]
    (result,) = json.loads(dimprobe("run", *request, "--json", "--out", "with"))["results"]
    assert len(result["cards"][0]["elsewhere"]["top"]) == 1
    assert (
        json.loads((tmp_path / "with" / result["folder"] / "result.json").read_text())["cards"]
        == result["cards"]
    )
    assert "In other text" in (tmp_path / "with/report.html").read_text()

    probing.run("sample", model=model, attributes="Tense", layers=3, k=2, quiet=True).save("without")
    (tmp_path / "without/outcome.json").unlink()  # As in the first release.
    later = ["cards", "without", "--dataset", "sample", "--card-corpus", "other.csv"]
    assert json.loads(dimprobe(*later, "--json"))["results"][0]["cards"] == result["cards"]
    assert result["cards"][1]["name"] in dimprobe(*later)
