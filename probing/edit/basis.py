"""What steering needs of a probe's data: each value's mean, and a sample of texts. It loads no model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import LabelledSpans, Task
from probing.data.inputs import Conversation, Message, Spans, Text
from probing.probe.examples import Examples
from probing.schema.edits import KeptExample, SteeringBasis

HELD_OUT_TEXTS = 64
_EXAMPLES, _CHARACTERS = 600, 150_000
_EXAMPLES_IN_A_MEAN = 2000


def basis_of(spans: Spans, task: Task, train: Examples, dimensions: list[int]) -> SteeringBasis:
    generator, values = np.random.default_rng(0), len(task.values)
    members = [generator.permutation(np.flatnonzero(task.train.labels == value)) for value in range(values)]
    means = [train.take(np.sort(own[:_EXAMPLES_IN_A_MEAN])).columns(dimensions).mean(0) for own in members]
    test_texts = np.unique(spans.input_of(task.test.spans), return_index=True)[1]
    return SteeringBasis(
        counts=list(map(len, members)),
        means=np.array(means).tolist(),
        examples=[
            example
            for own in members
            for example in _kept(
                spans, task.train.take(own[: _EXAMPLES // values + 1]), _CHARACTERS // values
            )
        ],
        held_out=_kept(
            spans, task.test.take(generator.permutation(test_texts)[:HELD_OUT_TEXTS]), _CHARACTERS // 3
        ),
    )


def _kept(spans: Spans, chosen: LabelledSpans, characters: int) -> list[KeptExample]:
    """The first examples whose texts have about this many characters in all."""
    kept = []
    texts = spans.input_of(chosen.spans).tolist()
    for span, text, value in zip(chosen.spans.tolist(), texts, chosen.labels.tolist(), strict=True):
        if characters <= 0:
            break
        if spans.written is None or spans.offsets is None:
            example = KeptExample(text=spans.in_text(text), place=span - int(spans.starts[text]), value=value)
        else:
            written = spans.text(text)
            stored = list(written.messages) if isinstance(written, Conversation) else written
            example = KeptExample(text=stored, place=spans.offsets[span].tolist(), value=value)
        kept.append(example)
        characters -= len(str(text_of(example)))
    return kept


def text_of(example: KeptExample) -> Text:
    if isinstance(example.text, str):
        return example.text
    if isinstance(example.place, int):
        return " ".join(map(str, example.text))
    return Conversation(tuple(Message(*message) for message in example.text))


def spans_of(examples: Sequence[KeptExample]) -> tuple[Spans, NDArray[np.int64]]:
    """The examples' texts as spans, and the number of each example's own span."""
    places = [example.place for example in examples]
    if offsets := [[place] for place in places if not isinstance(place, int)]:
        return Spans.within(list(map(text_of, examples)), offsets), np.arange(len(examples))
    spans = Spans.of_words(list(map(str, example.text)) for example in examples)
    return spans, spans.starts[:-1] + np.array(places)
