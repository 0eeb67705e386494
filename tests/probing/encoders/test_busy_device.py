"""A GPU is kept busy if nothing in a batch's path waits for it. A pretend device counts what would."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from probing.data.inputs import Spans
from probing.encoders.hf import streaming
from probing.encoders.hf.preprocessing import TokenCollator
from probing.encoders.hf.runner import Runner
from probing.probe.prefilter import membership
from probing.progress import no_progress
from tests.support.embedding import embed_with, encoder_for, is_sample, set_pace
from tests.support.models import random_sentences

SENTENCES = random_sentences(60)
TO_THE_HOST = {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__index__", "__array__"}
OF_UNKNOWN_SIZE = {
    "nonzero",
    "unique",
    "unique_consecutive",
    "to_sparse",
    "masked_select",
    "coalesce",
    "bincount",
}


@pytest.fixture
def device(monkeypatch):
    """Its `waits` by name, over its `batches`. Whatever is computed from a site's state stays on it."""
    seen = SimpleNamespace(waits=Counter(), batches=0)

    class OnDevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            copies = name == "to" and args[1:2] == ("cpu",)
            masks = name == "__getitem__" and getattr(args[1], "dtype", None) is torch.bool
            if name in TO_THE_HOST | OF_UNKNOWN_SIZE or masks or (copies and not kwargs.get("non_blocking")):
                seen.waits[name] += 1
            result = super().__torch_function__(function, types, args, kwargs)
            return result.as_subclass(torch.Tensor) if copies or name == "cpu" else result

    def read(runner, keywords, sites, take, *rest, read=Runner.read):
        if is_sample(keywords):
            return read(runner, keywords, sites, take, *rest)
        seen.batches += 1
        return read(
            runner, keywords, sites, lambda site, state: take(site, state.as_subclass(OnDevice)), *rest
        )

    monkeypatch.setattr(Runner, "read", read)
    set_pace(monkeypatch, 10_000, 64, 16)
    return seen


@pytest.mark.parametrize("options", [{}, {"pooling": "max"}, {"vectors_type": "float16"}], ids=str)
def test_pooling_and_its_checks_wait_for_nothing(tiny_bert, device, options):
    embed_with(tiny_bert, SENTENCES, layers="all", **options)
    assert device.batches > 10
    assert device.waits == {}


def test_a_wait_is_noticed(tiny_bert, device, monkeypatch):
    monkeypatch.setattr(streaming, "_peaks", lambda rows: torch.tensor(rows.abs().amax(1).tolist()))
    embed_with(tiny_bert, SENTENCES)
    assert device.waits == {"tolist": device.batches}


def test_screening_copies_only_its_totals(tiny_bert, device):
    encoder, spans = encoder_for(tiny_bert), Spans.of_words(SENTENCES)
    words = np.arange(len(spans))
    encoder.sums(spans, encoder.sites([2], "mlp"), membership(words, words % 2, (len(words), 2)), no_progress)
    assert device.batches > 10
    assert device.waits == {"cpu": 3}


def test_a_batch_of_wide_rows_is_limited_in_bytes(tiny_bert, passes, monkeypatch):
    monkeypatch.setattr(streaming, "_BATCH_BYTES", 20 * 4 * 32 * 4)
    embed_with(tiny_bert, [["dog"] * 5] * 40, layers="all")
    assert [shape for _, shape in passes] == [(4, 7)] * 10


@pytest.mark.parametrize(("free", "tokens"), [(80e9, 32_768), (4e9, 3814), (1e6, 1)])
def test_a_batch_is_sized_by_the_gpus_free_memory(tiny_bert, monkeypatch, free, tokens):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free), None))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    runner = Runner(transformers.AutoModel.from_pretrained(tiny_bert), 3, TokenCollator())
    runner._hardware = "cuda"
    assert runner.batch_tokens(floats_per_token=32 * 4096) == tokens
