"""Pictures and recordings as people keep them."""

import shutil

import numpy as np
import pandas
import pytest
import soundfile
from PIL import Image

from probing import DimprobeError
from probing.data.dataset import UNUSED
from probing.data.media import MediaFile
from probing.operations.context import Context
from probing.operations.inputs import prepare_dataset
from probing.schema.probe_request import ProbeSettings
from tests.support.media import picture, save_pictures, save_recordings, tone


def read(data, **options):
    context = Context()
    with context.python_call(ProbeSettings, {"dataset": data, **options}, quiet=True) as request:
        return prepare_dataset(request, context)


@pytest.fixture
def pictures(tmp_path):
    return save_pictures(tmp_path / "pictures")


@pytest.fixture
def recordings(tmp_path):
    return save_recordings(tmp_path / "recordings")


def listed(folder):
    paths = sorted(folder.glob("*/??.png"))
    return pandas.DataFrame(
        {"file_name": [f"{p.parent.name}/{p.name}" for p in paths], "label": [p.parent.name for p in paths]}
    )


def test_every_layout_of_the_same_pictures_is_the_same_dataset(pictures, tmp_path):
    (pictures / "red/.DS_Store").write_text("x")
    shutil.copy(pictures / "red/00.png", pictures / "red/._00.png")
    by_folder, rows = read(pictures), listed(pictures)
    embedded = [{"bytes": (pictures / name).read_bytes(), "path": None} for name in rows.file_name]
    pandas.DataFrame({"image": embedded, "label": rows.label}).to_parquet(tmp_path / "rows.parquet")
    rows.assign(file_name=rows.file_name.str.replace("/", "\\")).to_csv(
        pictures / "metadata.csv", index=False
    )
    paths = rows.assign(file_name=[pictures / name for name in rows.file_name])

    assert (by_folder.unit, len(by_folder.spans), by_folder.skipped) == ("picture", 40, {})
    assert {read(each).digest for each in (pictures, tmp_path / "rows.parquet", paths)} == {by_folder.digest}


@pytest.mark.slow
def test_a_hugging_face_dataset_gives_its_pictures_and_the_names_of_its_classes(pictures):
    import datasets

    rows = listed(pictures)
    features = datasets.Features(
        {"image": datasets.Image(), "label": datasets.ClassLabel(names=["green", "red"])}
    )
    columns = {"image": [str(pictures / name) for name in rows.file_name], "label": list(rows.label)}
    assert read(datasets.Dataset.from_dict(columns, features)).digest == read(pictures).digest


def test_split_folders_are_splits_and_a_class_called_train_is_a_class(pictures, tmp_path):
    (pictures / "red").rename(pictures / "train")
    assert {labels["label"] for labels in read(pictures).labels} == {"green", "train"}

    save_pictures(tmp_path / "split/train")
    for colour in ("red", "green"):
        (folder := tmp_path / "split/test" / colour).mkdir(parents=True)
        picture(colour, 999).save(folder / "new.JPG")
    shutil.copy(tmp_path / "split/train/red/00.png", tmp_path / "split/test/red/copy.png")
    dataset = read(tmp_path / "split")
    assert [dataset.spans.preview(each) for each in np.flatnonzero(dataset.split == 2)] == [
        "test/green/new.JPG",
        "test/red/new.JPG",
    ]
    assert list(dataset.skipped.values()) == [1]


@pytest.mark.parametrize(
    ("places", "tested", "unlabelled"),
    [
        (["unzipped/photos/{label}"], None, 0),
        (["Training/{label}", "Testing/{label}"], 20, 0),
        (["seg_train/seg_train/{label}", "seg_test/seg_test/{label}"], 20, 0),
        (["train/{label}", "train/{label}", "test/{label}", "."], 10, 10),
        (["train/{label}", "train/{label}", "train/{label}", "test"], None, 10),
    ],
    ids=["a wrapping folder", "long names", "names within names", "files beside the splits", "a hidden test"],
)
def test_the_classes_are_found_at_any_depth_and_a_split_is_never_one(
    pictures, tmp_path, places, tested, unlabelled
):
    for number, path in enumerate(sorted(pictures.glob("*/*.png"))):
        folder = tmp_path / "moved" / places[number % len(places)].format(label=path.parent.name)
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / f"{number}.png")
    dataset = read(tmp_path / "moved")
    assert {labels["label"] for labels in dataset.labels if labels} == {"green", "red"}
    assert dataset.skipped.get("no label", 0) == unlabelled
    assert (None if dataset.test_is_drawn else np.count_nonzero(dataset.split == 2)) == tested


def test_files_that_cannot_be_read_are_named_and_counted(pictures):
    picture("red", 0).resize((400, 400)).save(cut := pictures / "red/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:2000])
    (pictures / "red/page.png").write_text("<html>")
    Image.new("1", (9000, 9000)).save(pictures / "red/vast.png")
    dataset = read(pictures)
    assert dataset.skipped == {"unreadable file": 3}
    assert np.count_nonzero(dataset.split != UNUSED) == 40
    assert any(
        "red/cut.jpg (damaged), red/page.png (damaged)" in note and "80 megapixels" in note
        for note in dataset.notes
    )


@pytest.mark.parametrize("name", ["../secret.wav", "{tmp}/secret.wav", "link.wav"])
def test_a_path_cannot_leave_the_tables_folder(recordings, tmp_path, name):
    shutil.copy(recordings / "0.wav", tmp_path / "secret.wav")
    (recordings / "link.wav").symlink_to(tmp_path / "secret.wav")
    with (recordings / "metadata.csv").open("a") as table:
        table.write(f"{name.format(tmp=tmp_path)},low\n")
    with pytest.raises(DimprobeError, match=r"line 42: .* leads out of the table's folder"):
        read(recordings / "metadata.csv")


def test_a_table_with_text_too_is_read_as_text_unless_its_files_are_named(recordings):
    rows = pandas.read_csv(recordings / "metadata.csv")
    rows.assign(text=[f"tone number {each}" for each in rows.index]).to_csv(
        recordings / "metadata.csv", index=False
    )
    assert [read(recordings, **asked).unit for asked in ({}, {"text_column": "file_name"})] == [
        "text",
        "recording",
    ]


def test_a_header_is_found_whatever_its_headings(recordings):
    (table := recordings / "metadata.csv").write_text(
        table.read_text().replace("file_name,pitch", "clip,kind")
    )
    assert (read(recordings).text_column, len(read(recordings).spans)) == ("clip", 40)


def test_a_row_with_too_few_cells_is_named(recordings):
    with (recordings / "metadata.csv").open("a") as table:
        table.write("0.wav\n")
    with pytest.raises(DimprobeError, match="line 42: expected 2 columns"):
        read(recordings)


def test_times_that_are_not_seconds_are_refused(recordings):
    rows = pandas.read_csv(recordings / "metadata.csv").assign(start=0, end=3200)
    rows.to_csv(recordings / "metadata.csv", index=False)
    with pytest.raises(
        DimprobeError, match=r"line 2: 0.wav, 0–3200 s is empty, or not within its recording of 0.30 s"
    ):
        read(recordings)


def test_pictures_are_upright_and_in_colour_however_they_were_saved(tmp_path):
    plain = picture("red", 0)
    grey, exif, clear = np.asarray(plain.convert("L")), Image.Exif(), plain.convert("RGBA")
    exif[0x0112] = 6  # The camera was turned.
    clear.putpixel((0, 0), (0, 0, 0, 0))
    whitened = np.array(plain)
    whitened[0, 0] = 255
    cases = [
        (plain.transpose(Image.Transpose.ROTATE_90), {"exif": exif}, np.asarray(plain)),
        (Image.fromarray(grey), {}, np.dstack([grey] * 3)),
        (Image.fromarray(grey.astype(np.uint16) * 257), {}, np.dstack([grey] * 3)),
        (clear, {}, whitened),
    ]
    for image, options, expected in cases:
        image.save(tmp_path / "saved.png", **options)
        assert np.array_equal(MediaFile("saved.png", tmp_path / "saved.png").picture(), expected)


@pytest.mark.parametrize(("rate", "name"), [(8000, "a.wav"), (44_100, "a.flac"), (48_000, "a.aiff")])
def test_stereo_at_any_rate_becomes_the_same_sound(tmp_path, rate, name):
    sound = tone("high", 0.5, 0, rate)
    soundfile.write(tmp_path / name, np.column_stack([1.5 * sound, 0.5 * sound]), rate)
    samples, _ = MediaFile(name, tmp_path / name).sound(16_000)
    assert samples[100:-100] == pytest.approx(tone("high", 0.5, 0)[100:-100], abs=0.01)
