"""What steering needs of a probe's data: each value's mean, and samples of its examples. It loads no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import LabelledSpans, Task, some_inputs
from probing.data.inputs import Conversation, Message, Spans, Text
from probing.probe.examples import Examples
from probing.schema.edits import KeptExample, SteeringBasis

HELD_OUT_TEXTS = 64
_EXAMPLES_IN_A_MEAN = 2000


def basis_of(task: Task, train: Examples, dimensions: list[int]) -> SteeringBasis:
    generator = np.random.default_rng(0)
    members = [
        generator.permutation(np.flatnonzero(task.train.labels == value)) for value in range(len(task.values))
    ]
    means = [train.take(np.sort(own[:_EXAMPLES_IN_A_MEAN])).columns(dimensions).mean(0) for own in members]
    return SteeringBasis(counts=list(map(len, members)), means=np.array(means).tolist())


@dataclass(frozen=True)
class Sample:
    """Examples to learn a direction from, and other texts to measure the loss on."""

    spans: Spans
    examples: LabelledSpans
    held_out: list[Text]

    @classmethod
    def of_task(cls, spans: Spans, task: Task) -> Self:
        texts = some_inputs(spans, task.test.spans, HELD_OUT_TEXTS)
        return cls(spans, task.train, list(map(spans.text, texts.tolist())))

    @classmethod
    def of_kept(cls, examples: Sequence[KeptExample], held_out: Sequence[KeptExample]) -> Self:
        spans, own = _spans_of(examples)
        return cls(
            spans,
            LabelledSpans(own, np.array([each.value for each in examples])),
            list(map(_text_of, held_out)),
        )


def _text_of(example: KeptExample) -> Text:
    if isinstance(example.text, str):
        return example.text
    if isinstance(example.place, int):
        return " ".join(map(str, example.text))
    return Conversation(tuple(Message(*message) for message in example.text))


def _spans_of(examples: Sequence[KeptExample]) -> tuple[Spans, NDArray[np.int64]]:
    """The examples' texts as spans, and the number of each example's own span."""
    places = [example.place for example in examples]
    if offsets := [[place] for place in places if not isinstance(place, int)]:
        return Spans.within(list(map(_text_of, examples)), offsets), np.arange(len(examples))
    spans = Spans.of_words(list(map(str, example.text)) for example in examples)
    return spans, spans.starts[:-1] + np.array(places)
