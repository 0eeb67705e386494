"""A text classifier that scores what a model wrote."""

import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from probing.encoders.hf.chat import after_reasoning
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.models import StoredModel
from probing.encoders.hf.runner import Runner, pack
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError, blaming
from probing.progress import Progress
from probing.stats.intervals import Floats
from probing.wording import listing

_MOST_LISTED = 20
ANY_LABEL = ""
"""For a judge whose verdict is its likeliest label, whichever that is."""


class Judge:
    """A text classifier that scores generations. An unsuitable one is refused at once, before anything is generated."""

    def __init__(
        self, name: str, label: str | None, device: str, allow_pickle: bool, progress: Progress
    ) -> None:
        self._device = device
        with blaming("judge", ("model",)):
            checkpoint = Checkpoint(parse_source(name), None, allow_pickle)
            self._model = StoredModel(checkpoint)
            config = self._model.config
            self._labels = [str(config.id2label[number]) for number in range(config.num_labels)]
            if len(self._labels) < 2 or "ForSequenceClassification" not in str(config.architectures):
                raise DimprobeError(
                    f"{checkpoint.name} does not sort texts into classes. Give a model for text classification.",
                    field="judge",
                )
            alike = [each for each in self._labels if each.casefold() == (label or "").casefold()]
            # A dataset's class id names the judge's class of that number.
            alike = alike or [each for number, each in enumerate(self._labels) if str(number) == label]
            if not alike and label != ANY_LABEL:
                raise DimprobeError(
                    f"The judge's labels are {listing(self._labels, _MOST_LISTED)}. Say which to count, with "
                    "--judge-label.",
                    field="judge_label",
                )
            checkpoint.fetch_weights(progress)
        self.label, self.revision = (alike or self._labels)[0], checkpoint.revision

    def verdicts(self, texts: Sequence[str], progress: Progress) -> tuple[Floats, Floats]:
        """For each text, the label's probability, and 1 if it is the likeliest label."""
        scores, place = self._logits(texts, progress), self._labels.index(self.label)
        if self._model.config.problem_type == "multi_label_classification":
            chances, verdicts = scores[:, place].sigmoid(), scores[:, place] > 0
        else:
            chances, verdicts = scores.softmax(1)[:, place], scores.argmax(1) == place
        return np.array(chances.tolist()), np.array(verdicts.tolist(), float)

    def likeliest(self, texts: Sequence[str], progress: Progress) -> list[str]:
        return [self._labels[place] for place in self._logits(texts, progress).argmax(1).tolist()]

    def _logits(self, texts: Sequence[str], progress: Progress) -> Tensor:
        with blaming("judge", ("model",)):
            classifier = self._model.classifier(self._device, progress)
        tokenizer, config = self._model.tokenizer(start_token=False), self._model.config
        texts = list(map(after_reasoning, texts))
        distinct = list(dict.fromkeys(texts))
        inputs = {
            text: [*tokenizer.opening, *tokens[: tokenizer.capacity], *tokenizer.closing]
            or [tokenizer.padding]
            for text, tokens in zip(distinct, tokenizer.encode(map(str.strip, distinct)), strict=True)
        }

        def length(text: str) -> int:
            return len(inputs[text])

        def classify(runner: Runner, batch: list[str]) -> dict[str, list[float]]:
            logits = runner.logits(runner.collate([inputs[text] for text in batch]))
            return dict(zip(batch, logits.float().tolist(), strict=True))

        # A decoder's classification head finds the last token by its padding id. So batches are not padded, and a
        # model with no such id reads one text at a time.
        most = 1 if config.get_text_config().pad_token_id is None else sys.maxsize
        batches = pack(distinct, length, classifier.batch_tokens(), max_padding=0, max_load=most)
        found: dict[str, list[float]] = {}
        for logits in classifier.map(classify, batches, length):
            found |= logits
            progress("judging", len(found), len(distinct))
        return torch.tensor([found[text] for text in texts])
