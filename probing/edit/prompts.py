"""From a pair's texts to the inputs that score its two answers, and the sub-tokens that can be patched in them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Literal

from probing.edit.pairs import Answer, Pair
from probing.encoders.hf.models import LanguageModel
from probing.errors import DimprobeError
from probing.schema.edits import Position

_GAP = re.compile(r"\[MASK\]|<mask>")
# Closing punctuation and English clitics follow a word with no space.
_ATTACHED = re.compile(r"([.,;:!?…%)\]}”»。，、；：！？]|n?['’](s|t|d|m|re|ve|ll))(?!\w)")

# Nor is there a space after a line break, an opening bracket or an opening quotation mark.
_OPENING = re.compile(r"""([\s(\[{“‘«]|\s["'])\Z""")
Where = Position | Literal["onward"] | int
"""`onward` is from where the two prefixes part, and a number counts from `last`."""
Choice = tuple[int, ...]
"""Token ids, any one of which counts as the answer."""


@dataclass(frozen=True)
class Prompt:
    """One input to the model. A pair needs two if its answers differ in length, or before their last sub-token."""

    tokens: list[int]
    reads: list[tuple[int, Choice, int]]
    """The log-probabilities that make up the score, as (position, token ids, sign): + for the answer, − for the
    other.
    """
    answer_at: int
    last: int
    """The position at which the answer's first sub-token is predicted."""
    own: range
    """The positions that are not special tokens."""
    differing: Sequence[int] = ()
    other: "Prompt | None" = None
    """The same input with the other prefix."""
    sources: Sequence[int] = ()
    """For each position, the position in `other` that is aligned with it."""

    @property
    def answer_tokens(self) -> list[tuple[Choice, int]]:
        """The token ids that are read, each with its sign."""
        return [(choice, sign) for _, choice, sign in self.reads]

    def positions(self, position: Where) -> Sequence[int]:
        if isinstance(position, int):
            return [self.last + position] if self.last + position in self.own else []
        if position == "onward":
            shifted = [at for at, source in enumerate(self.sources) if at != source]
            return range(min([*self.differing, *shifted, self.last]), len(self.tokens))
        # Mean ablation spares special tokens, whose states are nothing like the mean of the words.
        everywhere = range(len(self.tokens)) if self.other else self.own
        return {"last": [self.last], "differing": self.differing, "all": everywhere}[position]


@dataclass(frozen=True)
class Trial:
    """A pair, as the model is given it."""

    pair: Pair
    prompts: list[Prompt]


class UnusableError(Exception):
    """Says why a pair is left out."""


class Prompter:
    """Makes trials of pairs. Every text becomes sub-tokens through the model's one tokenizer."""

    def __init__(self, model: LanguageModel, *, add_space: bool = True) -> None:
        self._model, self._add_space = model, add_space
        self._set_members: dict[str, list[int]] = {}
        self._spelt_starts = 0
        self._plain_texts: set[str] = set()
        start = [*model.tokenizer.opening, getattr(model.model.config, "bos_token_id", None)]
        self._start = [token for token in start if isinstance(token, int)][:1]
        self._start_spelling = "".join(map(model.tokenizer.spelling, self._start))

    def trials(self, pairs: Sequence[Pair], position: Position, skipped: Counter[str]) -> list[Trial]:
        """Those that cannot be used are counted in `skipped`."""
        trials = []
        for pair in pairs:
            try:
                prompts = self._of_prefixes(pair) if pair.prefix else self._of_sentences(pair)
                if not any(prompt.positions(position) for prompt in prompts):
                    raise UnusableError("no sub-token to patch at that position")
                trials.append(Trial(pair, prompts))
            except UnusableError as reason:
                skipped[str(reason)] += 1
        return trials

    def notes(self, trials: Sequence[Trial]) -> list[str]:
        """How the texts were read, where that could be other than was meant."""
        answers = [answer for trial in trials for answer in (trial.pair.answer, trial.pair.other_answer)]
        ids = [each for answer in answers for each in answer[:1] if isinstance(each, int)]
        notes = []
        if self._spelt_starts:
            notes.append(
                f"Texts whose opening {self._start_spelling} was read as the start token: {self._spelt_starts:,}."
            )
        if spelt := self._model.tokenizer.spelt_out(self._plain_texts):
            notes.append(
                f"The prefixes spell out {sum(spelt.values()):,} special tokens, such as {next(iter(spelt))}, which "
                "are read as ordinary characters. To read them as special, add --special-tokens."
            )
        if ids:
            first = (
                f"{each} is {self._model.tokenizer.spelling(each)!r}" for each in list(dict.fromkeys(ids))[:4]
            )
            notes.append(f"The answers were read as token ids. For this model, {', '.join(first)}.")
        elif all(isinstance(answer, str) and answer.strip().isdigit() for answer in answers):
            notes.append("The answers were read as numerals. If they are token ids, say so with answer_ids.")
        return notes

    def _of_prefixes(self, pair: Pair) -> list[Prompt]:
        prompts = self._after(pair.prefix, pair)
        if pair.other_prefix is None:
            return prompts
        others = self._after(pair.other_prefix, pair)
        if [each.answer_tokens for each in prompts] != [each.answer_tokens for each in others]:
            raise UnusableError("an answer has other sub-tokens after each prefix")
        if prompts[0].tokens == others[0].tokens:
            raise UnusableError("the model reads both prefixes alike")
        return list(map(_beside, prompts, others))

    def _after(self, prefix: str, pair: Pair) -> list[Prompt]:
        # In a chat the prefix is the user's whole turn, and the answer begins the reply.
        tokenizer = self._model.tokenizer
        start, text = (tokenizer.prompt(prefix), "") if tokenizer.is_chat else self._without_start(prefix)
        before, after = [*_GAP.split(text, maxsplit=1), ""][:2]
        self._plain_texts.update((before, after))
        before, encode = before.strip(" ") if self._add_space else before, tokenizer.encode
        if not isinstance(pair.answer, str) or not isinstance(pair.other_answer, str):
            head, tail = encode([before, after])
            good, bad = (self._choice(answer, before) for answer in (pair.answer, pair.other_answer))
            if set(good) & set(bad):
                raise UnusableError("the model reads both answers alike")
            return _prompts(start + head, [[good], [bad]], tail, self._model)
        answers = [before + self._spaced(answer, before) for answer in (pair.answer, pair.other_answer)]
        head, *filled = encode([before, *answers, answers[0] + after])
        if any(tokens[: len(head)] != head for tokens in filled) or filled[2][: len(filled[0])] != filled[0]:
            raise UnusableError("an answer shares a sub-token with the text beside it")
        spelt = [_one_by_one(tokens[len(head) :]) for tokens in filled[:2]]
        return _prompts(start + head, spelt, filled[2][len(filled[0]) :], self._model)

    def _without_start(self, text: str) -> tuple[list[int], str]:
        """The start token, and the text without its spelling.

        It is given once, whether or not the tokenizer adds it.
        """
        if not self._start_spelling or not text.lstrip().startswith(self._start_spelling):
            return [], text
        self._spelt_starts += 1
        return [] if self._model.tokenizer.opening else self._start, text.lstrip().removeprefix(
            self._start_spelling
        )

    def _spaced(self, answer: str, before: str) -> str:
        if not self._add_space:
            return answer
        return (
            f" {answer.strip()}"
            if before and not (_ATTACHED.match(answer) or _OPENING.search(before))
            else answer.strip()
        )

    def _choice(self, answer: Answer, before: str) -> Choice:
        members = [answer] if isinstance(answer, str) else answer
        tokens = {
            self._token(each if isinstance(each, int) else self._spaced(each, before)) for each in members
        }
        return tuple(sorted(tokens))

    def _token(self, member: str | int) -> int:
        if isinstance(member, int):
            if member >= (known := self._model.model.config.get_text_config().vocab_size):
                raise DimprobeError(
                    f"An answer is the token id {member}, and {self._model.name} has only {known:,} tokens. Give the "
                    "ids of this model's tokenizer, or the answers as text.",
                    field="pairs",
                )
            return member
        if member not in self._set_members:
            # Tokenised after a line break, where nothing merges or gains a space. After the prefix, 16 and 00 could
            # merge.
            line_break, both = self._model.tokenizer.encode(["\n", f"\n{member}"])
            self._set_members[member] = (
                both[len(line_break) :] if both[: len(line_break)] == line_break else []
            )
        if len(self._set_members[member]) != 1:
            raise UnusableError("a set holds an answer that is not one sub-token")
        return self._set_members[member][0]

    def _of_sentences(self, pair: Pair) -> list[Prompt]:
        """A causal model scores everything after the sentences diverge. A masked model fills in only what differs."""
        (start, good), (_, bad) = (
            self._without_start(str(text)) for text in (pair.answer, pair.other_answer)
        )
        sentences = self._model.tokenizer.encode([good.strip(), bad.strip()])
        head = _shared_start(sentences)
        rests = [tokens[len(head) :] for tokens in sentences]
        tail = _shared_start([rest[::-1] for rest in rests])[::-1]
        middles = [rest[: len(rest) - len(tail)] for rest in rests]
        scored = middles if self._model.kind == "masked" else rests
        prompts = _prompts(start + head, list(map(_one_by_one, scored)), tail, self._model)
        lengths = [len(middle) for middle in middles] if len(prompts) == 2 else [max(map(len, middles))]
        return [
            replace(
                prompt, differing=range(prompt.answer_at, min(prompt.answer_at + length, len(prompt.tokens)))
            )
            for prompt, length in zip(prompts, lengths, strict=True)
        ]


def _one_by_one(tokens: list[int]) -> list[Choice]:
    return [(token,) for token in tokens]


def _shared_start(sequences: list[list[int]]) -> list[int]:
    return [first for first, _ in takewhile(lambda both: both[0] == both[1], zip(*sequences, strict=False))]


def _prompts(
    head: list[int], answers: list[list[Choice]], tail: list[int], model: LanguageModel
) -> list[Prompt]:
    tokenizer, masked = model.tokenizer, model.kind == "masked"
    if answers[0] == answers[1]:
        raise UnusableError("the model reads both answers alike")
    if not all(answers):
        raise UnusableError("one answer or sentence only lacks something of the other")
    if any(tokenizer.unknown in choice for answer in answers for choice in answer):
        raise UnusableError("an answer holds the model's unknown token")
    start = len(tokenizer.opening) + len(head)
    last = start if masked else start - 1
    if last < 0:
        raise UnusableError("nothing precedes the answer")
    prompts = []
    for sign, answer in zip((1, -1), answers, strict=True):
        given = [choice[0] for choice in answer[:-1]]
        text = [*head, *[tokenizer.mask] * len(answer), *tail] if masked else [*head, *given]
        if tokenizer.capacity and len(text) > tokenizer.capacity:
            raise UnusableError("too long for the model")
        tokens = [*tokenizer.opening, *text, *(tokenizer.closing if masked else [])]
        reads = [(at, choice, sign) for at, choice in enumerate(answer, last)]
        own = range(len(tokenizer.opening), len(tokenizer.opening) + len(text))
        prompts.append(Prompt(tokens, reads, start, last, own))
    good, bad = prompts
    return [replace(good, reads=good.reads + bad.reads)] if good.tokens == bad.tokens else prompts


def _beside(prompt: Prompt, other: Prompt) -> Prompt:
    cut, other_cut = prompt.answer_at, other.answer_at
    sources = [
        *aligned(prompt.tokens[:cut], other.tokens[:other_cut]),
        *(other_cut + at for at in aligned(prompt.tokens[cut:], other.tokens[other_cut:])),
    ]
    differing = [at for at, source in enumerate(sources) if prompt.tokens[at] != other.tokens[source]]
    return replace(prompt, other=other, sources=sources, differing=differing)


def aligned(own: list[int], other: list[int]) -> list[int]:
    """For each token of `own`, the position in `other` that is aligned with it.

    Unequal stretches align at their ends.
    """
    sources = list(range(len(own)))
    if len(own) != len(other):
        matcher = SequenceMatcher(None, own, other, autojunk=False)
        for _, start, stop, other_start, other_stop in matcher.get_opcodes():
            # An inserted stretch is aligned with the token before it, as an ending is with its stem.
            back = int(start > 0 and (start == stop or other_start == other_stop))
            for at in range(start - back, stop):
                sources[at] = max(other_stop - (stop - at), other_start - back)
    return sources
