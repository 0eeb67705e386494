"""`dimprobe tagger`, without the service."""

import json

import conllu
import pytest
from click.testing import CliRunner

from service.cli import main
from tests.support.taggers import write_treebank


def dimprobe(*arguments):
    return CliRunner().invoke(main, ["tagger", *map(str, arguments)], catch_exceptions=False)


def test_train_evaluate_and_tag(tmp_path):
    source = write_treebank(tmp_path / "source", "xs", {"train": 30})
    target = write_treebank(tmp_path / "target", "xt", {"train": 20, "dev": 5, "test": 5})
    out = tmp_path / "tagger"
    train = [
        "train",
        "--source",
        source,
        "--target",
        target,
        "--target-size",
        10,
        "--epochs",
        1,
        "--out",
        out,
    ]
    train += ["--lstm-width", 8, "--no-pairwise"]
    trained = dimprobe(*train)
    assert "xs → xt · 30 source and 10 target sentences · kept epoch 1 of 1" in trained.stdout.splitlines()[2]
    assert not (out / "pairwise.png").exists()

    scored = json.loads(dimprobe("evaluate", out, target, "--json").stdout)
    assert scored["scores"] == json.loads((out / "result.json").read_text())["test"]
    assert scored["run_id"]

    (tmp_path / "text.txt").write_text("solekdt 犬\n")
    tagged = dimprobe("tag", out, tmp_path / "text.txt")
    assert [word["form"] for word in conllu.parse(tagged.stdout)[0]] == ["solekdt", "犬"]
    assert "Tagged 2 words in 1 sentences, as xt." in tagged.stderr

    unknown = dimprobe("tag", out, tmp_path / "text.txt", "--language", "fi")
    assert (unknown.exit_code, unknown.stdout) == (2, "")
    assert "only: xs, xt" in unknown.stderr
    assert "already holds a tagger" in dimprobe(*train).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --target sample --epochs 0", "epochs: input should be greater than or equal to 1"),
        ("train --target sample --preset paper --encoder-layer 3", "name an encoder"),
        ("train --target sample --wait", "Add --submit"),
        ("tag nowhere text.txt", "No trained tagger at nowhere"),
        ("tag nowhere text.txt --submit --allow-pickle", "--allow-pickle is for work done here"),
    ],
)
def test_mistakes_get_a_message(arguments, message):
    result = dimprobe(*arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr
