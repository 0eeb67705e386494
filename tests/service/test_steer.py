"""`steer`, `ablate` and named cards by route, client and command."""

import json

import pandas
import pytest
from click.testing import CliRunner
from mlflow import MlflowClient

from service.cli import main
from service.client import Client
from tests.support.api import App, assert_problem, serving
from tests.support.chat import save_judge
from tests.support.circuit import agreement_pairs, save_circuit

AIM = {"toward": "see", "strengths": [1], "max_new_tokens": 1}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("lab"))
    app.judge, texts = save_judge(app.data / "judge"), agreement_pairs()[["prefix", "answer"]]
    with serving(app.flask) as url:
        app.client, model = Client(url, quiet=True), save_circuit(app.data / "circuit")
        app.probe = app.client.submit(
            texts.set_axis(["text", "label"], axis=1), model=model, layers=[1], pooling="last", k=1
        )
        app.run(app.probe.id)
        yield app
    app.backend.close()


def test_the_route_steers_with_a_finished_probe(lab):
    job = lab.client.steer(lab.probe, ["the dog", "a cat"], judge=lab.judge, **AIM)
    lab.run(job.id)
    unsteered, _, selected, *_ = job.results().results

    assert (unsteered.generations, unsteered.judged_share) == ([" sees", " sees"], 0)
    assert (selected.generations, selected.judged_share) == ([" see", " see"], 1)
    assert job.csv() == job.artifact("generations.csv").decode()
    assert list(job.results().to_dataframe().method.unique()) == [
        "none",
        "effect",
        "selected",
        "random",
        "dense",
    ]
    assert job.status().model == lab.probe.status().model


def test_the_route_guards_its_paths(lab, tmp_path):
    (outside := tmp_path / "prompts.txt").write_text("the dog\n")
    request = {"result": lab.probe.id, "prompts": lab.client.upload(outside).id, **AIM}
    for field in ("result", "prompts", "loss_text", "judge", "model"):
        assert_problem(
            lab.post("/steerings", request | {field: str(outside)}), 422, "outside the folders", field=field
        )


def test_the_command_prints_the_sweep_and_records_it_in_mlflow(lab, tmp_path):
    (tmp_path / "prompts.txt").write_text("<b>the dog\n\na cat\n")
    command = [
        "steer",
        str(lab.probe.download(tmp_path / "probe")),
        str(tmp_path / "prompts.txt"),
        "--toward",
        "see",
    ]
    command += ["--strength", "1", "--strength", "-2", "--max-new-tokens", "1"]
    as_json, for_people = (
        CliRunner().invoke(main, [*command, *more], env={"DIMPROBE_HOME": str(tmp_path / "home")})
        for more in (["--json"], ["--judge", lab.judge, "--out", str(tmp_path / "out")])
    )
    assert as_json.exit_code == for_people.exit_code == 0, as_json.output + for_people.output
    outcome = json.loads(as_json.stdout)
    selected = {each["strength"]: each for each in outcome["results"] if each["method"] == "selected"}
    history = MlflowClient(f"sqlite:///{tmp_path}/home/mlflow.db").get_metric_history(
        outcome["run_id"], "loss_change/selected"
    )

    assert {strength: each["generations"][1] for strength, each in selected.items()} == {
        1: " see",
        -2: " sees",
    }
    assert {point.step: point.value for point in history} == {
        1: selected[-2]["loss_change"],
        2: selected[1]["loss_change"],
    }
    assert for_people.stdout.startswith("Steering toward see with")
    assert "&lt;b&gt;the dog" in (tmp_path / "out/report.html").read_text()
    again = CliRunner().invoke(
        main, ["rerun", str(tmp_path / "out")], env={"DIMPROBE_HOME": str(tmp_path / "home")}
    )
    assert "Nothing has changed" in again.stderr


def test_ablation_and_named_cards_run_by_route_and_by_command(lab, tmp_path):
    pairs, model = agreement_pairs(), lab.probe.status().model
    table = pandas.DataFrame({"text": pairs.prefix + " " + pairs.answer, "label": pairs.answer})
    ablation = lab.client.ablate(table, model=model, values=["see"], k=2)
    cards = lab.client.cards(model=model, dimensions=["L1N11"])
    lab.run(ablation.id), lab.run(cards.id)
    (result,) = ablation.results().results
    assert result.rankings["effect"].dimension_names == ["L2.mlp.11", "L2.mlp.40"]
    assert cards.results()[0].name == "L2.mlp.11"

    table.to_csv(tmp_path / "rows.csv", index=False)
    command = ["ablate", str(tmp_path / "rows.csv"), "--model", model, "--value", "see", "-k", "2", "--json"]
    outcome = json.loads(CliRunner().invoke(main, command, env={"DIMPROBE_HOME": str(tmp_path)}).stdout)
    history = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").get_metric_history(
        outcome["run_id"], "loss_change/see/effect"
    )
    assert [point.value for point in history] == pytest.approx(result.rankings["effect"].loss_change)


def test_monitors_transfers_and_answers_run_by_route_and_by_command(lab, tmp_path):
    pairs, model = agreement_pairs(), lab.probe.status().model
    table = pandas.DataFrame({"text": pairs.prefix, "label": pairs.answer})
    ordinary, aim = list(table.text[table.label == "sees"]), {"value": "see", "false_positive_rate": 0.1}
    asking = {"answer_column": "label", "samples": 1, "max_new_tokens": 1}
    jobs = [
        lab.client.monitor(lab.probe, ["a cat", "a dog the cats a dog"], calibration=ordinary, **aim),
        lab.client.transfer(lab.probe, table),
        lab.client.answer(table, model=model, **asking),
    ]
    for job in jobs:
        lab.run(job.id)
    watched, transferred, answered = (job.results() for job in jobs)
    assert watched.texts[1].flagged
    assert "cats" in watched.texts[1].passage
    assert transferred.results[0]["auroc"] == 1
    assert set(answered.to_dataframe().label) == {"right"}

    table.to_csv(rows := tmp_path / "rows.csv", index=False)
    (calm := tmp_path / "calm.txt").write_text("\n".join(ordinary))
    probe, out = lab.probe.download(tmp_path / "probe"), tmp_path / "answers.csv"

    def command(*words):
        ran = CliRunner().invoke(main, [*map(str, words), "--json"], env={"DIMPROBE_HOME": str(tmp_path)})
        assert ran.exit_code == 0, ran.output
        return json.loads(ran.stdout)

    options = ["--value", "see", "--calibration", calm, "--false-positive-rate", 0.1, "--dataset", rows]
    assert command("monitor", probe, rows, *options)["detection"]["monitor"]["recall"] == 1
    assert command("transfer", probe, rows)["results"][0]["auroc"] == 1
    command("answer", rows, "--model", model, "--answer-column", "label", "--max-new-tokens", 1, "--out", out)
    assert pandas.read_csv(out).model_labelled.all()
