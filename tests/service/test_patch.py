"""`patch` by route, client and command."""

import json

import pytest
from click.testing import CliRunner
from mlflow import MlflowClient

from service.cli import main
from service.client import Client
from tests.support.api import App, assert_problem, serving
from tests.support.circuit import USED, agreement_pairs, save_circuit


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("lab"))
    app.model = save_circuit(app.data / "circuit")
    with serving(app.flask) as url:
        app.client = Client(url, quiet=True)
        yield app
    app.backend.close()


def test_the_route_patches_uploaded_pairs_with_a_finished_probes_ranking(lab):
    texts = agreement_pairs()[["prefix", "answer"]].set_axis(["text", "label"], axis=1)
    probe = lab.client.submit(texts, model=lab.model, site="mlp", layers=[2], pooling="last", k=2)
    lab.run(probe.id)
    job = lab.client.patch(agreement_pairs(), model=lab.model, from_result=probe, k=3)
    lab.run(job.id)
    rankings = job.results().results[0].rankings

    assert (rankings["effect"].dimensions, rankings["probe"].dimensions) == (
        USED,
        probe.results().results[0].dimensions,
    )
    assert job.csv() == job.artifact("curves.csv").decode()
    assert set(job.results().to_dataframe().ranking) == {"whole", *rankings}


def test_the_route_guards_its_paths(lab):
    request = {"pairs": lab.client.upload(agreement_pairs()).id, "model": lab.model}
    for field in ("pairs", "test_file", "from"):
        assert_problem(
            lab.post("/patches", request | {field: "/etc/hostname"}), 422, "outside the folders", field=field
        )


def test_the_command_prints_the_curves_and_records_them_in_mlflow(lab, tmp_path):
    agreement_pairs().to_csv(tmp_path / "<b>pairs.csv", index=False)
    command = [
        "patch",
        str(tmp_path / "<b>pairs.csv"),
        "--model",
        lab.model,
        "--site",
        "mlp",
        "--layer",
        "2",
        "-k",
        "3",
    ]
    as_json, for_people = (
        CliRunner().invoke(main, [*command, *more], env={"DIMPROBE_HOME": str(tmp_path / "home")})
        for more in (["--json"], ["--out", str(tmp_path / "out")])
    )
    assert as_json.exit_code == for_people.exit_code == 0, as_json.output
    outcome = json.loads(as_json.stdout)
    (result,) = outcome["results"]
    assert (result["layer"], result["site"], result["pairs"], result["whole"]["flipped"]) == (2, "mlp", 12, 1)
    history = MlflowClient(f"sqlite:///{tmp_path}/home/mlflow.db").get_metric_history(
        outcome["run_id"], "recovery/effect/layer 2"
    )
    assert [point.value for point in sorted(history, key=lambda point: point.step)] == result["rankings"][
        "effect"
    ]["recovery"]
    assert "L2.mlp.11" in for_people.stdout
    assert "Patching on &lt;b&gt;pairs.csv" in (tmp_path / "out/report.html").read_text()
