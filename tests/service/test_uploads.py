import gzip
import io
import stat
import tarfile
import zipfile

import pytest

from tests.support.api import assert_problem

FILES = {"xx-ud-train.conllu": b"train\n" * 300, "xx-ud-dev.conllu": b"dev\n"}
WRAPPED = {f"UD_X-r2.1/{name}": content for name, content in FILES.items()}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tarred(files, compression="", **attributes):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            for attribute, value in attributes.items():
                setattr(entry, attribute, value)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def zip_link():
    entry = zipfile.ZipInfo("link")
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return zipped({entry: b"../elsewhere"})


def upload(app, files, query=""):
    return app.post(
        f"/datasets{query}", data={"files": [(io.BytesIO(data), name) for name, data in files.items()]}
    )


def test_the_same_files_get_the_same_id_however_they_are_packed(app):
    plain = upload(app, FILES, "?name=Mine")
    assert plain.status_code == 201
    assert app.http.get(plain.headers["Location"]).json["name"] == "Mine"
    stored = app.backend.uploads.path(plain.json["id"])
    assert {path.name: path.read_bytes() for path in stored.iterdir()} == FILES
    for archive in (
        {"x.zip": zipped(WRAPPED)},
        {"x.tar": tarred({f"./{name}": content for name, content in FILES.items()})},
        {"x.TAR.GZ": tarred(WRAPPED, "gz")},
        {"x.tar.bz2": tarred(WRAPPED, "bz2")},
        {"x.tar.xz": tarred(WRAPPED, "xz")},
    ):
        assert upload(app, archive).json["id"] == plain.json["id"]
    assert upload(app, {**FILES, "xx-ud-dev.conllu": b"other\n"}).json["id"] != plain.json["id"]


def test_what_is_left_out_of_an_archive_is_reported(app):
    extras = {"UD_X-r2.1/drafts/xx-ud-train.conllu": b"draft", "__MACOSX/._UD_X-r2.1": b""}
    stored = upload(app, {"UD_X.zip": zipped({**extras, **WRAPPED})}).json
    assert (stored["name"], set(stored["files"])) == ("UD_X", set(FILES))
    assert "left out 2" in stored["notes"][0]


@pytest.mark.parametrize(
    ("packed", "kept"),
    [
        (["README.md", "data/train.csv"], {"README.md", "train.csv"}),
        (
            ["x/labels.txt", "x/train/0.csv", "x/test/0.csv", "x/code/a.csv"],
            {"labels.txt", "train-0.csv", "test-0.csv"},
        ),
        (["train/0.csv", "test/0.csv"], {"train-0.csv", "test-0.csv"}),
    ],
)
def test_an_archive_keeps_the_data_in_its_subfolders(app, packed, kept):
    stored = upload(app, {"x.zip": zipped(dict.fromkeys(packed, "text,label\na b,c\n"))}).json
    assert set(stored["files"]) == kept


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x.zip", zipped({"../../escaped": b"x"}), "outside"),
        ("x.zip", zipped({"..\\escaped": b"x"}), "outside"),
        ("x.tar", tarred({"a/../../escaped": b"x"}), "outside"),
        ("x.tar", tarred({"/escaped": b"x"}), "outside"),
        ("x.tar", tarred({"link": b""}, type=tarfile.SYMTYPE, linkname=".."), "link"),
        ("x.tar", tarred({"link": b""}, type=tarfile.LNKTYPE, linkname="../x"), "link"),
        ("x.tar", tarred({"pipe": b""}, type=tarfile.FIFOTYPE), "device"),
        ("x.zip", zip_link(), "link"),
        ("../escaped", b"x", "cannot name a file"),
        ("x" * 300, b"x", "200 bytes"),
        ("x.zip", zipped({"line\nbreak": b"x"}), "control character"),
        ("x.zip", b"not a zip", "not a whole"),
        ("x.tgz", b"not gzip", "not a whole"),
        ("x.tgz", tarred(FILES, "gz")[:-20], "not a whole"),
        ("x.tar", tarred(FILES)[:2560], "not a whole"),
        ("x.tar", tarred(FILES)[:2600], "not a whole"),
        ("x.tgz", gzip.compress(tarred({"x" * 2_000_000: b""})), "headers are too large"),
        ("x.zip", zipped(FILES, zipfile.ZIP_BZIP2), "unusual method"),
        ("x.zip", zipped({}), "holds no files"),
        ("x.zip", zipped({"UD_A/a.conllu": b"a", "UD_B/b.conllu": b"b"}), "UD_A and UD_B"),
        ("x.tar", tarred({"a": b"1", "./a": b"2"}), "two files called a"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused_and_leaves_nothing(idle_app, name, content, words):
    assert_problem(upload(idle_app, {name: content}), 422, words, field="files")
    assert list(idle_app.backend.scratch.iterdir()) == []
    assert list(idle_app.home.parent.rglob("escaped")) == []


def test_sizes_are_limited_packed_and_unpacked(make_app):
    app = make_app(DIMPROBE_MAX_UPLOAD_MB="1", DIMPROBE_MAX_UNPACKED_MB="2")
    assert_problem(upload(app, {"x": bytes(1_000_001)}), 413, "DIMPROBE_MAX_UPLOAD_MB", field="files")
    halves = {"a": bytes(1_000_000), "b": bytes(1_000_001)}
    for archive in ({"x.zip": zipped(halves)}, {"x.tgz": tarred(halves, "gz")}):
        assert_problem(upload(app, archive), 413, "DIMPROBE_MAX_UNPACKED_MB", field="files")
    many = zipped({str(number): b"" for number in range(20_001)})
    assert_problem(upload(make_app(), {"x.zip": many}), 413, "20,000 files", field="files")
    assert upload(app, {"x.zip": zipped({"a": bytes(2_000_000)})}).status_code == 201


def test_an_upload_needs_files(idle_app):
    assert_problem(idle_app.post("/datasets", {"dataset": "sample"}), 422, "required", field="files")


def test_uploads_are_listed_newest_first_in_pages(app):
    ids = [upload(app, {"a.conllu": bytes([number])}).json["id"] for number in range(3)]
    first = app.get("/datasets?limit=2").json
    second = app.get(f"/datasets?limit=2&cursor={first['next_cursor']}").json
    assert [item["id"] for item in first["items"] + second["items"]] == ids[::-1]
    assert second["next_cursor"] is None
