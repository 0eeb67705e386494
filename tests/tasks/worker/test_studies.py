"""Whole studies, on generated treebanks whose vectors carry each attribute on a known dimension."""

import csv
import re
import shutil
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import probing
from probing.errors import DimprobeError
from probing.studies.request import StudySettings
from service.cli import main
from service.client import Client
from tasks.storage.artifacts import staging
from tasks.worker.local import run_locally
from tests.support.jobs import runs_of
from tests.support.planted import PLANTED, WIDTH, text_in, write_treebank, write_vectors
from tests.support.stack import tiny_request, tiny_study

SMALL = {"k": 2, "min_types": 5, "bootstrap": 50}


@pytest.fixture
def study(tracked, tmp_path):
    """Run a study of treebanks with these attributes and values. `change` may alter a treebank's vectors."""

    def run(treebanks, change=lambda name, vector: vector, **fields):
        vectors = {}
        for seed, (name, attributes) in enumerate(treebanks.items()):
            own = write_treebank(tmp_path / name, attributes, seed=seed)
            vectors |= {word: change(name, vector) for word, vector in own.items()}
        request = {"models": [write_vectors(tmp_path / "words.vec", vectors)], **SMALL, **fields}
        settings = StudySettings(datasets=[str(tmp_path / name) for name in treebanks], **request)
        return run_locally(tracked.config, "study", settings)

    return run


def rows(done, name):
    with (done.folder / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def values(done):
    return {(each.dataset_name, each.attribute): each.values for each in done.outcome.results}


def rerun_from_folder(backend, job_id):
    """What the command says in a home that does not know the job."""
    environment = {"MLFLOW_TRACKING_URI": backend.config.tracking_uri}
    return CliRunner().invoke(main, ["rerun", str(backend.folder(job_id))], env=environment).stderr


def test_probes_share_their_values_or_keep_their_own_and_are_marked(study, tracked):
    done = study(
        {
            "a": {"Case": ["Acc", "Nom", "Sing"], "Number": ["Plur", "Sing"]},
            "b": {"Case": ["Acc", "Nom"], "Number": ["Dual", "Sing"]},
        }
    )
    assert values(done) == {
        ("a", "Case"): ["Acc", "Nom"],
        ("b", "Case"): ["Acc", "Nom"],
        ("a", "Number"): ["Plur", "Sing"],
        ("b", "Number"): ["Dual", "Sing"],
    }
    marks = {row["attribute"]: row["same_values"] for row in rows(done, "overlap.csv")}
    assert marks == {"Case": "True", "Number": "False"}
    assert "Left out: Sing." in next(done.folder.glob("probes/0_*")).read_text(encoding="utf-8")

    member, first = done.outcome.settings.members()[0], done.outcome.results[0]
    again = run_locally(tracked.config, "probe", member, rerun_of=first.job_id)
    assert again.outcome.results[0].values == ["Acc", "Nom"]
    refusal = rerun_from_folder(tracked, first.job_id)
    assert re.search(f"kept the value Sing for one attribute .* {first.job_id}", refusal)


def test_a_members_folder_is_rerun_on_the_shared_values(study, tracked):
    number = {"Number": ["Plur", "Sing"]}
    done = study({"a": {"Case": ["Acc", "Gen", "Nom"], **number}, "b": {"Case": ["Acc", "Nom"], **number}})
    assert "Nothing has changed" in rerun_from_folder(tracked, done.outcome.results[0].job_id)


def test_a_value_that_was_left_out_may_hold_a_comma(tracked, tmp_path):
    words = {f"w{number}": np.random.default_rng(number).normal(size=WIDTH) for number in range(240)}
    for name, labels in {"a": ["Yes", "No", "Yes, partly"], "b": ["Yes", "No"]}.items():
        lines = [f'{word},"{label}"\n' for word, label in zip(words, cycle(labels))]
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(lines))
    request = {
        "datasets": [f"{tmp_path}/{name}.csv" for name in "ab"],
        "models": [write_vectors(tmp_path / "w.vec", words)],
    }
    first = run_locally(
        tracked.config, "study", StudySettings(**request, **SMALL | {"min_types": 2})
    ).outcome.results[0]
    assert first.unshared_values == {"label": ["Yes, partly"]}
    assert "Nothing has changed" in rerun_from_folder(tracked, first.job_id)


def test_transfer_that_cannot_be_scored_is_noted(tracked, tmp_path):
    settings = StudySettings(**tiny_study(tmp_path, ["a", "b"]), transfer=True)
    summary = run_locally(tracked.config, "study", settings).outcome.summary
    assert [(each.dataset, each.reason[:11]) for each in summary.skipped] == [
        ("a", "No transfer"),
        ("b", "No transfer"),
    ]


def test_a_study_of_uploads_has_short_names_that_differ(tracked, mlflow, tmp_path):
    def upload(name, *files):
        with staging(tracked.scratch) as folder:
            for file in files:
                shutil.copy(file, folder)
            return tracked.uploads.add(folder, name).id

    request = tiny_request(tmp_path)
    files, vectors = sorted(Path(request.pop("dataset")).iterdir()), Path(request.pop("model"))
    models = [upload("mine", vectors), upload("mine", shutil.copy(vectors, tmp_path / "twin.npy"))]
    settings = StudySettings(datasets=[upload("words", *files)], models=models, seeds=[0, 1], **request)
    done = run_locally(tracked.config, "study", settings)
    members = [f"words · mine ({model[7:13]}) · seed {seed}" for seed in (0, 1) for model in models]
    (parent,), children = runs_of(mlflow, done.job.id)
    assert {run.info.run_name for run in children} == {
        name.replace(" · ", " · Number · ", 1) for name in members
    }
    assert all(name in parent.data.tags["mlflow.note.content"] for name in members)
    assert "upload-" not in parent.info.run_name + (done.folder / "table.csv").read_text()


@pytest.mark.parametrize("fields", [{"share_values": False}, {"preset": "paper", "long_sentences": "window"}])
def test_sharing_can_be_declined(study, fields):
    done = study({"a": {"Case": ["Acc", "Gen", "Nom"]}, "b": {"Case": ["Acc", "Nom"]}}, **fields)
    assert [len(each) for each in values(done).values()] == [3, 2]


def test_seeds_that_redraw_the_splits_keep_one_task(study, tmp_path):
    fields = {"split_by": "lemma", "min_types": 16}
    done = study({"a": {"Case": ["Acc", "Gen", "Ins", "Nom"]}}, seeds=[0, 2], **fields)
    alone = [
        probing.run(tmp_path / "a", model=tmp_path / "words.vec", seed=seed, **SMALL | fields)
        .results[0]
        .values
        for seed in (0, 2)
    ]
    assert alone[0] != alone[1]
    assert [each.values for each in done.outcome.results] == [sorted({*alone[0]} & {*alone[1]})] * 2


def test_seeds_are_real_replicates_on_a_treebanks_own_splits(study):
    done = study({"a": {"Case": ["Acc", "Nom"]}}, seeds=[0, 1, 2], bootstrap=0)
    results = done.outcome.results
    scores = [each.curves.nmi[-1] for each in results]
    assert len(set(scores)) == 3
    assert {(each.tokens["train"], each.tokens["test"]) for each in results} == {(48, 60)}
    assert len({each.test_hash for each in results}) == 1
    (row,) = rows(done, "table.csv")
    assert float(row["nmi_low"]) < float(row["nmi"]) == pytest.approx(np.mean(scores))

    frame = Client().compare([done.folder]).summary()
    assert frame[["seed", "split_by", "values"]].to_numpy().tolist() == [
        [seed, "treebank", "Acc Nom"] for seed in range(3)
    ]
    assert (frame.job_id.nunique(), frame.model_revision.nunique()) == (3, 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attributes": ["Case", "Numbre"]}, "Did you mean Number"),
        ({"values": ["Acc", "Nmo"]}, "no value Nmo. The nearest are: Nom"),
        ({"attributes": ["Case"], "min_types": 99}, "no results.*--min-types 30 would do"),
    ],
)
def test_a_slip_fails_the_study(study, fields, message):
    with pytest.raises(DimprobeError, match=message):
        study({"a": {"Case": ["Acc", "Nom"], "Number": ["Plur", "Sing"]}}, **fields)


def test_an_attribute_that_one_dataset_lacks_is_reported_there(study):
    done = study({"a": {"Case": ["Acc", "Nom"]}, "b": {"Number": ["Plur", "Sing"]}}, attributes=["Case"])
    (skipped,) = done.outcome.summary.skipped
    assert skipped.reason.startswith("b has no attribute Case.")


def test_transfer_tells_the_same_code_from_a_mirrored_one_and_from_another_place(study):
    changes = {
        "source": lambda v: v,
        "same": lambda v: v,
        "mirrored": lambda v: 3 - v,
        "moved": lambda v: v[::-1],
    }
    done = study(
        {name: {"Case": ["Acc", "Nom"]} for name in changes},
        lambda name, vector: changes[name](vector),
        transfer=True,
        k=1,
    )
    assert len(rows(done, "transfer.csv")) == 12
    found = {each.target: each for each in done.outcome.summary.transfers if each.source == "source"}
    assert done.outcome.results[0].dimensions == [PLANTED["Case"]]
    assert found["same"].unchanged.low > 0.3
    assert found["same"].refitted.mean == pytest.approx(found["same"].own.mean, abs=0.05)
    assert found["mirrored"].unchanged.high < 0 < found["mirrored"].refitted.low
    assert max(found["moved"].refitted.mean, found["moved"].random.mean) < 0.1 < found["moved"].own.low


def test_checkpoints_are_an_axis(tracked, tmp_path):
    vectors = write_treebank(tmp_path / "a", {"Case": ["Acc", "Nom"]})
    generator = np.random.default_rng(1)
    write_vectors(
        tmp_path / "run-0.vec", {word: generator.normal(size=len(v)) for word, v in vectors.items()}
    )
    for step in (10, 1000):
        write_vectors(tmp_path / f"run-{step}.vec", vectors)
    model = {"model": f"{tmp_path}/run-{{step}}.vec", "steps": [0, 10, 1000]}
    done = run_locally(
        tracked.config, "study", StudySettings(datasets=[str(tmp_path / "a")], models=[model], **SMALL)
    )
    found = [
        (r["training_step"], r["shared_with_last_step"], float(r["nmi"]) > 0.3)
        for r in rows(done, "training.csv")
    ]
    assert found == [("0", "0", False), ("10", "2", True), ("1000", "2", True)]
    assert "Training step" in text_in(done.outcome.plot())
