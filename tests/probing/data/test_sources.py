import io
import shlex
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from probing.data.sources import Release, find_files, is_named, pending_download
from probing.errors import DimprobeError
from tests.support.treebanks import conllu, file_server, load, row, write

IMST_21 = "/UD_Turkish-IMST/archive/refs/tags/r2.1.tar.gz"


def one_word(form):
    return conllu([row(1, form)])


def archive_of(files, links=()):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content.encode())
            tar.addfile(member, io.BytesIO(content.encode()))
        for name in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, "README.md"
            tar.addfile(member)
    return packed.getvalue()


RELEASE = {f"top/tr-ud-{split}.conllu": one_word(split) for split in ("train", "dev", "test")}


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """What a local mirror answers, and what it was asked. No test here can reach another host."""
    replies = {IMST_21: [archive_of(RELEASE)]}
    with file_server(replies) as (url, asked):
        monkeypatch.setenv("DIMPROBE_UD_URL", f"{url}/")
        monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        yield replies, asked


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "cs-ud-train-l.conllu cs-ud-train-c.conllu.gz cs-ud-dev.conllu cs-ud-test.conllu stats.tsv",
            {"train": [1, 0], "dev": [2], "test": [3]},
        ),
        ("my-test-train.tsv my-test-valid.tsv README.txt", {"train": [0], "dev": [1]}),
        ("train.conllu train.conllu.gz TEST.conllu ._train.conllu", {"train": [0], "test": [2]}),
        ("latest.txt LICENSE.txt", {"train": [0]}),
        ("x-ud-test.conllu", {"train": [0]}),
    ],
)
def test_the_files_of_a_folder(tmp_path, names, expected):
    paths = [write(tmp_path / "dataset", "", name) for name in names.split()]
    files = find_files(str(tmp_path / "dataset"))
    assert files == {split: [paths[number] for number in numbers] for split, numbers in expected.items()}


def test_parts_are_joined_and_a_file_of_no_split_is_reported(tmp_path):
    for name in ("train-b", "train-a", "dev", "test", "extra"):
        write(tmp_path, one_word(name), f"x-{name}.conllu")
    dataset = load(".")
    assert (dataset.spans.forms, dataset.split.tolist()) == (
        ["train-a", "train-b", "dev", "test"],
        [0, 0, 1, 2],
    )
    assert dataset.name == tmp_path.name
    assert dataset.notes == ("Not read, since the name shows no split: x-extra.conllu.",)


def test_three_explicit_files(tmp_path):
    first, second, third = (write(tmp_path, one_word(name), name) for name in "abc")
    dataset = load(first, dev_file=str(third), test_file=str(second))
    assert (dataset.spans.forms, dataset.split.tolist()) == (["a", "c", "b"], [0, 1, 2])


@pytest.mark.parametrize(
    ("request_", "field", "message"),
    [
        ({"dataset": "two/en-trian.conllu"}, "dataset", "Did you mean two/en-train.conllu.*a UD name"),
        ({"dataset": "x" * 3000}, "dataset", "does not exist"),
        ({"dataset": "."}, "dataset", "holds no .conllu or .tsv file.*It holds two"),
        ({"dataset": "two"}, "dataset", "Cannot tell .* en-train.conllu, fr-train.conllu"),
        ({"dataset": "two", "dev_file": "two/en-train.conllu"}, "dev_file", "goes with a single train file"),
        ({"dataset": "two/en-train.conllu", "test_file": "nothing"}, "test_file", "nothing does not exist"),
        ({"dataset": "two/en-train.conllu", "dev_file": "two"}, "dev_file", "not a regular file"),
        (
            {"dataset": "two/en-train.conllu", "test_file": "./two/en-train.conllu"},
            "test_file",
            "two splits",
        ),
    ],
)
def test_wrong_paths(tmp_path, request_, field, message):
    for language in ("en", "fr"):
        write(tmp_path, one_word("a"), f"two/{language}-train.conllu")
    with pytest.raises(DimprobeError, match=message) as caught:
        load(**request_)
    assert caught.value.field == field


def test_the_old_name_and_the_new_one_at_the_papers_release_are_one_download(mirror):
    _, asked = mirror
    assert pending_download("UD_Turkish").endswith(IMST_21)
    assert asked == []
    for name in ("UD_Turkish", "UD_Turkish@2.1", "UD_Turkish-IMST@2.1", "UD_Turkish-IMST@r2.1"):
        dataset = load(name)
        assert (dataset.name, dataset.language) == ("UD_Turkish-IMST@2.1", "tr")
        assert dataset.spans.forms == ["train", "dev", "test"]
    assert asked == [IMST_21]
    assert pending_download("UD_Turkish") is None


def test_a_name_with_no_release_is_pinned():
    assert pending_download("UD_Turkish-IMST").endswith("/refs/tags/r2.17.tar.gz")


def test_workers_that_start_together_share_the_download(mirror):
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(lambda _: load("UD_Turkish").digest, range(4)))) == 1
    assert mirror[1] == [IMST_21]


def test_only_the_releases_own_files_are_unpacked(tmp_path, mirror):
    others = ["top/README.md", "top/LICENSE.txt", "top/stats.xml", "top/not-to-release/old-train.conllu"]
    strays = ["top/../../stray.conllu", str(tmp_path / "stray.conllu")]
    mirror[0][IMST_21] = [archive_of(RELEASE | dict.fromkeys(others + strays, ""), ["top/link.conllu"])]
    folder = find_files("UD_Turkish")["train"][0].parent
    assert {f"top/{path.name}" for path in folder.iterdir()} == {*RELEASE, *others[:2]}
    assert not list(tmp_path.rglob("stray*"))


@pytest.mark.parametrize(
    "bad",
    [b"<html>Sign in</html>", archive_of(RELEASE)[:-4], archive_of({"top/README.md": "Moved."})],
    ids=["page", "cut-off", "no-data"],
)
def test_a_bad_archive_is_not_kept(mirror, bad):
    mirror[0][IMST_21].insert(0, bad)
    with pytest.raises(DimprobeError, match="is not a treebank's archive"):
        load("UD_Turkish")
    assert load("UD_Turkish").spans.forms == ["train", "dev", "test"]


def test_an_unknown_name():
    with pytest.raises(
        DimprobeError, match=r"no UD_Klingon-KLI in UD 2\.17.*look like UD_Turkish-IMST"
    ) as caught:
        load("UD_Klingon-KLI")
    assert caught.value.field == "dataset"


@pytest.mark.parametrize("name", ["UD_Turkish", "sample"])
def test_a_local_path_wins_over_a_name(tmp_path, mirror, name):
    assert is_named(name)
    write(tmp_path, one_word("local"), f"{name}/words.conllu")
    assert not is_named(name)
    assert load(name).spans.forms == ["local"]
    assert mirror[1] == []


@pytest.mark.parametrize("text", ["./UD_Turkish", "UD_Turkish/..", "UD_Turkish@main", "UD_Turkish.conllu"])
def test_what_is_not_a_name(text):
    assert not is_named(text)


def test_finding_files_imports_nothing_heavy():
    code = "import sys, probing.data.sources; print(*{'numpy', 'torch', 'conllu'} & set(sys.modules))"
    root = sys.modules["probing"].__path__[0] + "/.."
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b""


def test_czech_is_fetched_from_its_renamed_repository():
    for name in ("UD_Czech", "UD_Czech-PDT@2.1", "UD_Czech-PDTC@2.1"):
        assert Release.parse(name).url.endswith("/UD_Czech-PDTC/archive/refs/tags/r2.1.tar.gz")


def test_a_folder_of_two_datasets_is_refused_with_the_arguments_for_one(tmp_path):
    for name in ("a_train", "a_test", "b_train", "b_test"):
        write(tmp_path, one_word(name), f"my pairs/{name}.conllu")
    with pytest.raises(DimprobeError, match="These are 2 datasets") as caught:
        load("my pairs")
    train, option, test = shlex.split(str(caught.value).rpartition(": ")[2])
    assert (option, load(train, test_file=test).spans.forms) == ("--test-file", ["a_train", "a_test"])
