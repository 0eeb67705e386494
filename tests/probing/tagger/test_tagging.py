import io
import re

import conllu
import pytest

from probing.data.conllu import read_sentences
from probing.errors import DimprobeError
from probing.schema.tagger_jobs import TaggingSettings
from tests.support.taggers import tag_into


def tag(trained, path, output=None, **request):
    output = output or io.StringIO()
    tag_into(TaggingSettings(tagger=str(trained.folder), file=str(path), device="cpu", **request), output)
    return output.getvalue()


def test_text_becomes_conllu_with_a_confidence_for_each_label(toy, tmp_path):
    (tmp_path / "in.txt").write_text("solekdt  paraz\n\n#犬 🐕\r\n2020 a b c d e f\n")
    text = tag(toy, tmp_path / "in.txt")
    first, second, third = conllu.parse(text)
    assert first.metadata == {"sent_id": "1", "text": "solekdt paraz"}
    assert [word["upos"] for word in first] == ["NOUN", "VERB"]
    assert "\tCase=Acc|Number=Plur|Person[psor]=2\t" in text
    confidence = dict(item.split(":") for item in first[0]["misc"]["Confidence"].split(","))
    assert set(confidence) == {"UPOS", "Case", "Number", "Person[psor]"}
    assert all(0.5 < float(probability) <= 1 for probability in confidence.values())
    assert ([word["form"] for word in second], second.metadata["sent_id"]) == (["#犬", "🐕"], "3")
    assert len(third) == 7


@pytest.mark.parametrize(
    "name", ["tanl", "empty-nodes", "maximal-empty-node", "whitespace", "layered-features"]
)
def test_conllu_keeps_everything_but_upos_and_feats(toy, test_data, tmp_path, name):
    original = test_data / f"conllu-cases/valid/{name}.conllu"
    text = tag(toy, original)
    for before, after in zip(original.read_text().splitlines(), text.splitlines(), strict=True):
        if not re.match(r"\d+\t", before):
            assert after == before
            continue
        old, new = before.split("\t"), after.split("\t")
        assert [new[i] for i in (0, 1, 2, 4, 6, 7, 8)] == [old[i] for i in (0, 1, 2, 4, 6, 7, 8)]
        assert new[3] in ("NOUN", "VERB")
        assert new[9].startswith("Confidence=" if old[9] == "_" else f"{old[9]}|Confidence=")

    # The name no longer says CoNLL-U, and the confidences are replaced, not added to.
    (tmp_path / "tagged.txt").write_text(text)
    assert len([*read_sentences(tmp_path / "tagged.txt")]) == len([*read_sentences(original)])
    assert tag(toy, tmp_path / "tagged.txt") == text


def test_the_language_is_the_target_unless_another_is_named(toy, tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("qqq www")
    assert tag(toy, path) == tag(toy, path, language="xt") != tag(toy, path, language="xs")
    with pytest.raises(DimprobeError, match="does not know the language 'fi', only: xs, xt") as caught:
        tag(toy, path, language="fi")
    assert caught.value.field == "language"


def test_tabs_separate_words_only_when_the_format_says_text(toy, tmp_path):
    (tmp_path / "in.txt").write_text("sole\tparaz\n")
    assert len(conllu.parse(tag(toy, tmp_path / "in.txt", format="text"))[0]) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"\n \n", "holds no words"),
        (b"sole\nsol\xe9 paraz\n", "line 2: byte 0xE9"),
        (b"1\ta\t_\t_\t_\t_\t_\t_\t_\t_\n\n1\tb\n", "line 3: expected 10"),
        (b"a " * 10_001, "line 1: over 10,000 words"),
    ],
    ids=["missing", "empty", "latin-1", "short row", "no line breaks"],
)
def test_a_faulty_file_is_refused_before_anything_is_written(toy, tmp_path, content, message):
    path, output = tmp_path / "in.txt", io.StringIO()
    if content:
        path.write_bytes(content)
    with pytest.raises(DimprobeError, match=message) as caught:
        tag(toy, path, output)
    assert (caught.value.field, output.getvalue()) == ("file", "")
