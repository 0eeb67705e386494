"""Which test words an intervention can use, and what each would turn into."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import chain

from probing.data.conllu.words import NO_VALUE
from probing.data.dataset import Dataset, Task
from probing.encoders.hf.subtokens import Pieces, SpanTokenizer
from probing.encoders.hf.text_windows import windows_of


@dataclass(frozen=True)
class Word:
    """One test word, in the input that gave it its vector."""

    tokens: list[int]
    start: int
    stop: int
    """The word is `tokens[start:stop]`."""
    value: int
    rivals: dict[int, int]
    """For a masked model: the tokens that spell the same lemma with another value, and that value."""

    def pooled(self, pooling: str) -> range:
        """The sub-tokens that the probe saw."""
        whole = range(self.start, self.stop)
        return {"first": whole[:1], "last": whole[-1:]}.get(pooling, whole)


class Words:
    """The task's test words, each in its input or as the reason why it cannot be used."""

    def __init__(self, dataset: Dataset, task: Task, tokenizer: SpanTokenizer, *, masked: bool) -> None:
        self._dataset = dataset
        self._task = task
        self._tokenizer = tokenizer
        self._masked = masked
        self._paradigms = _paradigms(dataset, task) if masked else {}
        self._pieces: Pieces = tokenizer.learn(chain.from_iterable(self._paradigms.values()), {})

    def of(self, example: int) -> Word | str:
        word, value = int(self._task.test.spans[example]), int(self._task.test.labels[example])
        sentence = int(self._dataset.spans.input_of(self._task.test.spans[example]))
        self._tokenizer.learn(self._dataset.spans.in_text(sentence), self._pieces)
        own = self._pieces[self._dataset.spans.forms[word]]
        if not own:
            return "no sub-token"

        rivals: dict[int, int] = {}
        if self._masked:
            if not self._is_one_token(own):
                return "not one sub-token"
            for form, other in self._paradigms.get(self._dataset.lemmas[word], {}).items():
                # An uncased model reads "Dogs" and "dogs" alike, so the comparison is of tokens.
                if other != value and self._is_one_token(self._pieces[form]) and self._pieces[form] != own:
                    rivals[self._pieces[form][0]] = other
            if not rivals:
                return "its lemma has no form of one sub-token with another value"

        (text,) = self._tokenizer.tokenise(self._dataset.spans, [sentence], self._pieces)
        tokens, (_, start, stop, _) = next(
            (window.content, piece)
            for window in windows_of(text, self._tokenizer)
            for piece in window.pieces
            if piece.example == word
        )
        if not self._masked:
            tokens = tokens[: len(tokens) - len(self._tokenizer.closing)]
            if stop == len(tokens):
                return "nothing follows it"
        return Word(tokens, start, stop, value, rivals)

    def _is_one_token(self, pieces: list[int]) -> bool:
        return len(pieces) == 1 and pieces[0] != self._tokenizer.unknown


def _paradigms(dataset: Dataset, task: Task) -> dict[str, dict[str, int]]:
    """Each lemma's forms in any split, with the value that each has most often."""
    counts = Counter(
        (dataset.lemmas[word], dataset.spans.forms[word], value)
        for part in (task.train, task.dev, task.test)
        for word, value in zip(part.spans.tolist(), part.labels.tolist(), strict=True)
        if dataset.lemmas[word] != NO_VALUE
    )
    paradigms: dict[str, dict[str, int]] = defaultdict(dict)
    for (lemma, form, value), _ in counts.most_common():
        paradigms[lemma].setdefault(form, value)
    return dict(paradigms)
