import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from probing.encoders import cache
from probing.encoders.cache import Entry, vectors_folder
from probing.encoders.hf import models as loading
from probing.errors import DimprobeError
from tests.support.embedding import (
    assert_close,
    embed_with,
    layers_of,
    reference_vectors,
    run_python,
    set_pace,
    start_python,
    too_long,
)
from tests.support.models import MINILM, SENTENCES, random_sentences, save_tiny_model, word_vectors

TEXTS = [[[word] * 50] * 10 for word in ("dog", "cat", "bird")]
ENTRY_BYTES = 500 * 32 * 4 + 500 * 8 + 1000


def limit_to(entries, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE_LIMIT_GB", str(entries * ENTRY_BYTES / 1e9))


def keys():
    return [entry.key for entry in cache.list_entries()]


def test_a_repeat_imports_no_transformers_and_opens_no_connection():
    first = embed_with(MINILM, SENTENCES)
    too_long(SENTENCES, MINILM)
    printed = run_python(
        f"""
        import sys
        calls = []
        def forbid(event, _):
            if event in ("socket.connect", "socket.getaddrinfo"):
                calls.append(event)
                raise OSError(event)
        sys.addaudithook(forbid)
        from tests.support.embedding import embed_with, layers_of, too_long
        vectors = layers_of(embed_with("{MINILM}", {SENTENCES}))[6]
        print(any(too_long({SENTENCES}, "{MINILM}")), "transformers" in sys.modules, calls)
        print(type(vectors).__name__, vectors[3, 5])
        """
    )
    assert printed == f"False False []\nmemmap {layers_of(first)[6][3, 5]!s}\n"


def test_only_the_layers_that_are_missing_are_computed(tiny_bert, passes):
    embed_with(tiny_bert, SENTENCES, layers=[1, 3])
    passes.clear()
    embed_with(tiny_bert, SENTENCES, layers="last")
    assert not passes
    embed_with(tiny_bert, SENTENCES, layers="all")
    assert {tuple(layers) for layers, _ in passes} == {(0, 2)}
    (entry,) = cache.list_entries()
    assert (entry.model, entry.words, entry.layers) == (tiny_bert, 16, [0, 1, 2, 3])


def test_the_key_follows_the_text_the_weights_and_the_settings_but_not_the_path(tiny_bert, tmp_path):
    copy = shutil.copytree(tiny_bert, tmp_path / "copy")
    embed_with(tiny_bert, [["the", "dog"], ["sees"]])
    embed_with(copy, [["the", "dog"], ["sees"]], device="auto")
    assert len(keys()) == 1
    embed_with(copy, [["the"], ["dog", "sees"]])
    embed_with(copy, [["the", "dog"], ["sees"]], pooling="first")
    embed_with(save_tiny_model(copy, seed=1), [["the", "dog"], ["sees"]])
    assert len(keys()) == 4


def test_the_last_model_stays_loaded(tiny_bert, monkeypatch):
    embed_with(tiny_bert, TEXTS[0])
    monkeypatch.setattr(loading.StoredModel, "_pretrained", lambda *_: pytest.fail("loaded again"))
    assert layers_of(embed_with(tiny_bert, TEXTS[1]))[3].shape == (500, 32)


def test_a_killed_run_frees_its_lock_and_is_resumed(tiny_bert):
    sentences = random_sentences(200)
    words = sum(map(len, sentences))
    code = f"""
        import time
        from pytest import MonkeyPatch
        from tests.support.embedding import embed_with, set_pace

        set_pace(MonkeyPatch(), 100, 64, 3)
        def progress(stage, done, total):
            if stage == "embedding" and done > total / 2:
                print("half", flush=True)
                time.sleep(300)
        embed_with({tiny_bert!r}, {sentences}, progress=progress)
    """
    with start_python(code) as process:
        try:
            assert process.stdout.readline() == "half\n"
            assert cache.prune() == []
        finally:
            process.kill()
    assert [(entry.layers, entry.unfinished_layers) for entry in cache.list_entries()] == [([], [3])]

    reports = []
    resumed = embed_with(tiny_bert, sentences, progress=lambda *report: reports.append(report))

    done = [done for stage, done, _ in reports if stage == "embedding"]
    assert words / 4 < done[0] < done[-1] == words
    assert_close(word_vectors(resumed, 3), reference_vectors(tiny_bert, sentences)[3])


def test_a_new_layer_beside_a_cancelled_one_starts_from_the_beginning(tiny_bert, monkeypatch):
    set_pace(monkeypatch, 50, 64, 3)
    sentences = random_sentences(60)

    def cancel(stage, done, total):
        if stage == "embedding" and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        embed_with(tiny_bert, sentences, layers=[3], progress=cancel)
    embedding = embed_with(tiny_bert, sentences, layers=[1, 3])
    expected = reference_vectors(tiny_bert, sentences)
    assert_close(np.stack([word_vectors(embedding, 1), word_vectors(embedding, 3)]), expected[[1, 3]])


def test_two_workers_compute_an_entry_once(tiny_bert, passes):
    started, waiting = threading.Event(), threading.Event()

    def first(stage, *_):
        if stage == "embedding":
            started.set()
            assert waiting.wait(60)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(embed_with, tiny_bert, [["the", "dog"]], progress=first)
        assert started.wait(60)
        reader = embed_with(tiny_bert, [["the", "dog"]], progress=lambda *_: waiting.set())
    assert len(passes) == 1
    assert np.array_equal(layers_of(reader)[3], layers_of(writer.result())[3])


@pytest.mark.parametrize("name", ["layer-3.npy", "rows.npy", "entry.json"])
def test_a_file_that_was_cut_short_is_made_again(tiny_bert, name):
    expected = word_vectors(embed_with(tiny_bert, SENTENCES), 3)
    path = vectors_folder() / keys()[0] / name
    os.truncate(path, path.stat().st_size // 2)
    assert_close(word_vectors(embed_with(tiny_bert, SENTENCES), 3), expected)


def test_the_least_recently_used_is_evicted_and_its_reader_goes_on(tiny_bert, monkeypatch):
    limit_to(2.5, monkeypatch)
    monkeypatch.setattr("time.time_ns", lambda: 10**18)  # A clock that never ticks.
    embed_with(tiny_bert, TEXTS[0])
    evicted = embed_with(tiny_bert, TEXTS[1])
    newer, older = keys()
    embed_with(tiny_bert, TEXTS[0])

    embed_with(tiny_bert, TEXTS[2])

    assert keys()[1:] == [older]
    assert not (vectors_folder() / newer).exists()
    assert_close(word_vectors(evicted, 3), reference_vectors(tiny_bert, TEXTS[1])[3])


def test_vectors_larger_than_the_limit_are_refused_before_any_work(tiny_bert, monkeypatch, passes):
    limit_to(2, monkeypatch)
    with pytest.raises(DimprobeError, match="fewer layers, or raise DIMPROBE_CACHE_LIMIT_GB"):
        embed_with(tiny_bert, TEXTS[0], layers="all")
    assert not passes


def test_a_full_disk_is_refused_before_any_work_and_costs_no_entry(tiny_bert, monkeypatch, passes):
    embed_with(tiny_bert, TEXTS[0])
    passes.clear()
    usage = shutil.disk_usage(tiny_bert)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(DimprobeError, match=r"need 6.41e-05 GB, and the disk of .* has 0 GB to spare"):
        embed_with(tiny_bert, TEXTS[1])
    assert not passes
    assert len(keys()) == 1


def test_prune_by_age_and_by_size(tiny_bert):
    for text in TEXTS:
        embed_with(tiny_bert, text)
    newest, middle, oldest = keys()
    os.utime(Entry(vectors_folder() / oldest).manifest_file, (0, 0))

    assert [entry.key for entry in cache.prune(unused_for_days=30)] == [oldest]
    assert [entry.key for entry in cache.prune(keep_bytes=ENTRY_BYTES)] == [middle]
    assert [entry.key for entry in cache.prune()] == [newest]
    assert cache.list_entries() == []


@pytest.mark.parametrize("text", ["lots", "0", "nan"])
def test_a_wrong_limit_is_explained(text, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE_LIMIT_GB", text)
    with pytest.raises(DimprobeError, match="DIMPROBE_CACHE_LIMIT_GB: it should be"):
        cache.size_limit()


def test_a_cache_that_cannot_be_written_is_explained(tiny_bert, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(Path(tiny_bert, "config.json")))
    with pytest.raises(DimprobeError, match="DIMPROBE_CACHE"):
        embed_with(tiny_bert, SENTENCES)
