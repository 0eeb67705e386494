"""Texts and conversations to sub-tokens.

Where a text is a list of words, each distinct form is tokenised by itself and the pieces are joined. A sub-token
then cannot land on the wrong word, whatever the tokenizer does with pre-split input, and a word with none shifts
nobody. A text as written is tokenised whole, and its spans are found by their characters. A conversation goes through
the model's chat template, and is one span.
"""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probing.data.inputs import Message, Spans, Text, messages_of
from probing.errors import DimprobeError, dataset_error, first_line
from probing.schema.probe_request import TextFormat
from probing.wording import excerpt

Stretch = tuple[int, int]
"""A range of positions, as (start, stop)."""
_PLACEHOLDER = "\ue000"


class ChatTemplate:
    """The tokenizer's own template, which only transformers renders, in its sandbox."""

    def __init__(self, tokenizer: Any, special: Mapping[int, str]) -> None:
        if not tokenizer.chat_template:
            raise DimprobeError(
                "This model has no chat template, so it cannot read conversations. Use its chat or instruct "
                "version, or give plain texts and leave out --chat.",
                field="model",
            )
        self._tokenizer, self._special = tokenizer, special

    def encode(self, messages: Sequence[Message], *, prompted: bool) -> tuple[list[int], list[Stretch]]:
        """The ids of `apply_chat_template`, and each message's content in them. `prompted` adds the prompt to answer.

        The ids differ only where a content spells out a special token, which stays text.
        """
        text = self._render(messages, prompted)
        contents = [self._place_of(number, messages, prompted, text) for number in range(len(messages))]
        found = self._tokens(text, 0, len(text), as_text=False)
        forged = {
            at
            for at, (token, start, end) in enumerate(found)
            if token in self._special
            for message, (low, high) in zip(messages, contents, strict=True)
            if start < high and low < end and self._special[token] in message.content
        }
        if forged:
            found = list(self._respelt(text, found, forged))
        tokens, starts, ends = ([each[part] for each in found] for part in range(3))
        return tokens, [
            (bisect_right(ends, low), bisect_left(starts, high)) if low < high else (0, 0)
            for low, high in contents
        ]

    def _render(self, messages: Sequence[Message], prompted: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [message._asdict() for message in messages], tokenize=False, add_generation_prompt=prompted
            )
        except Exception as error:  # A template raises what it likes.
            roles = ", ".join(message.role for message in messages[:8])
            raise DimprobeError(
                f"The model's chat template fails on a conversation whose roles begin {roles}: "
                f"{first_line(error)[:200]}. Give the roles that it takes, or use another model.",
                field="model",
            ) from None

    def _place_of(self, number: int, messages: Sequence[Message], prompted: bool, text: str) -> Stretch:
        """Where a message's content lies in the rendered text, found by changing it and comparing.

        Searching for the content would fail where the template trims it.
        """
        changed = [
            *messages[:number],
            messages[number]._replace(content=_PLACEHOLDER),
            *messages[number + 1 :],
        ]
        other = self._render(changed, prompted)
        start = len(commonprefix([text, other]))  # noqa: RUF071 (characters are meant)
        return start, len(text) - len(commonprefix([text[start:][::-1], other[start:][::-1]]))  # noqa: RUF071

    def _tokens(self, text: str, start: int, stop: int, *, as_text: bool) -> list[tuple[int, int, int]]:
        """Tokenise `text[start:stop]` into (token id, first character, end), with characters counted in the whole
        text.
        """
        encoded = self._tokenizer(
            text[start:stop],
            add_special_tokens=False,
            split_special_tokens=as_text,
            return_offsets_mapping=True,
            verbose=False,
        )
        return [
            (piece, start + low, start + high)
            for token, (low, high) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
            # SentencePiece reads "</s>" as special whatever it is told.
            for piece in (
                self._tokenizer.convert_tokens_to_ids(list(self._special[token]))
                if as_text and token in self._special
                else [token]
            )
        ]

    def _respelt(
        self, text: str, found: list[tuple[int, int, int]], forged: set[int]
    ) -> Iterator[tuple[int, int, int]]:
        """Tokenise again, as ordinary text, each stretch in which a message spells out a special token."""
        own = [at for at, (token, _, _) in enumerate(found) if token in self._special and at not in forged]
        for before, after in zip([-1, *own], [*own, len(found)], strict=True):
            if forged.isdisjoint(range(before, after)):
                yield from found[before + 1 : after]
            else:
                start = found[before][2] if before >= 0 else 0
                stop = found[after][1] if after < len(found) else len(text)
                yield from self._tokens(text, start, stop, as_text=True)
            yield from found[after : after + 1]


Pieces = dict[str, list[int]]
"""The sub-tokens of each form."""

_BARE = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
_SHOWN_AT_EACH_END = 12


@dataclass(frozen=True)
class Tokenised:
    """One text, without special tokens."""

    tokens: list[int]
    first_span: int
    ranges: list[tuple[int, int]]
    """Each span's first sub-token, and the one after its last."""
    cuts: Sequence[int]
    """Where the text may be cut into windows, from 0 to its length."""
    turns: Sequence[Stretch] = ()
    """For a conversation, the stretches that are pooled."""
    preamble: int = 0
    """How many sub-tokens of a conversation are its system prompt and the template's opening."""

    def in_examples(self) -> NDArray[np.bool_]:
        """Marks the sub-tokens of the words, spans or turns that are probed, without any preamble."""
        marked = np.zeros(len(self.tokens), bool)
        for _, start, stop, _ in self.pooled("mean"):
            marked[max(start, self.preamble) : stop] = True
        return marked

    def pooled(self, pooling: str) -> Iterator[tuple[int, int, int, int]]:
        """Each stretch that is pooled: its span, its start and stop, and how many sub-tokens the span pools in all."""
        if len(self.turns) > 1 and pooling not in ("first", "last"):
            whole = sum(stop - start for start, stop in self.turns)
            yield from ((self.first_span, start, stop, whole) for start, stop in self.turns)
            return
        for span, (start, stop) in enumerate(self.ranges, self.first_span):
            if start < stop:
                first, end = (
                    stop - 1 if pooling == "last" else start,
                    start + 1 if pooling == "first" else stop,
                )
                yield span, first, end, end - first


class SpanTokenizer:
    def __init__(self, tokenizer: Any, positions: int | None) -> None:
        """`positions` is the longest input that the model takes, special tokens included."""
        self._tokenizer = tokenizer
        self._format = TextFormat()
        self._template: ChatTemplate | None = None
        self._word_start = self._find_word_start()
        self.opening, self.closing = self._find_special_tokens()
        self.positions = positions
        self.padding: int = tokenizer.pad_token_id or 0  # GPT-2 has none; padding is masked anyway.
        self.mask: int = tokenizer.mask_token_id
        self.unknown: int | None = tokenizer.unk_token_id
        # split_special_tokens does not stop SentencePiece from reading the word "</s>" as the end of a text.
        self._spellings: dict[int, list[int]] = {
            token: tokenizer.convert_tokens_to_ids(list(text))
            for token, text in zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
            if token != self.unknown
        }

    @property
    def is_chat(self) -> bool:
        return self._template is not None

    @cached_property
    def special(self) -> dict[int, str]:
        """Every special token. A chat's markers are often among the added tokens alone."""
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        named = zip(self._tokenizer.all_special_ids, self._tokenizer.all_special_tokens, strict=True)
        special = {token: each.content for token, each in added.items() if each.special} | dict(named)
        # GPT-2's end of text also stands for its unknown token, which it never needs.
        is_only_unknown = self.unknown != self._tokenizer.eos_token_id
        return {
            token: text for token, text in special.items() if token != self.unknown or not is_only_unknown
        }

    @property
    def capacity(self) -> int | None:
        """The most sub-tokens of text that one input holds."""
        return self.positions and self.positions - len(self.opening) - len(self.closing)

    def with_start_token(self, config: Any) -> "SpanTokenizer":
        """A tokenizer that always adds a start token.

        A decoder's first position is an attention sink with a huge norm.
        """
        choices = (
            self._tokenizer.bos_token_id,
            getattr(config, "bos_token_id", None),
            self._tokenizer.eos_token_id,
        )
        started = copy.copy(self)
        started.opening = self.opening or [token for token in choices if isinstance(token, int)][:1]
        return started

    def reading(self, text_format: TextFormat) -> "SpanTokenizer":
        reader = copy.copy(self)
        reader._format = text_format
        if text_format.template is not None:
            self._check_offsets()
            # A template writes all the special tokens that its model wants.
            reader._template, reader.opening, reader.closing = (
                ChatTemplate(self._tokenizer, self.special),
                [],
                [],
            )
        return reader

    def within(self, positions: int) -> "SpanTokenizer":
        """A tokenizer for inputs of at most this length, special tokens included, but with room for some text."""
        if self.is_chat:  # Part of a conversation is no input for a chat model.
            return self
        shorter, least = copy.copy(self), len(self.opening) + len(self.closing) + 1
        shorter.positions = min(self.positions or positions, max(positions, least))
        return shorter

    def spelling(self, token: int) -> str:
        return self._tokenizer.decode([token]).strip()

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = True) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def prompt(self, text: Text) -> list[int]:
        """The whole input after which a causal model goes on with this text, or in a chat answers it."""
        if self._template:
            return self._template.encode(messages_of(text), prompted=True)[0]
        return [*self.opening, *(token for token, _, _ in self._plain([str(text)])[0])]

    def said(self, text: Text) -> tuple[list[int], Sequence[int]]:
        """The input for a text, and the positions of its own words. In a chat those are the replies, if it has any."""
        if not self._template:
            tokens = self.prompt(text)
            return tokens, range(len(self.opening), len(tokens))
        messages = messages_of(text)
        tokens, contents = self._template.encode(messages, prompted=False)
        speaker = "assistant" if any(message.role == "assistant" for message in messages) else "user"
        own = (
            range(*place)
            for message, place in zip(messages, contents, strict=True)
            if message.role == speaker
        )
        return tokens, list(chain.from_iterable(own))

    def description(self) -> object:
        """All that decides which sub-tokens a model is given."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else self._tokenizer.get_vocab()
        return [rules, self.opening, self.closing, self.capacity]

    def learn(self, words: Iterable[str], pieces: Pieces) -> Pieces:
        """Add these words to `pieces`, and return it."""
        forms = list({form for form in words if form not in pieces})
        for form, ids in zip(forms, self.encode(self._word_start + form for form in forms), strict=True):
            if not self._spellings.keys().isdisjoint(ids):
                ids = [piece for token in ids for piece in self._spellings.get(token, [token])]
            pieces[form] = ids if form.strip() else []
        return pieces

    def tokenise(self, spans: Spans, texts: Sequence[int], pieces: Pieces) -> list[Tokenised]:
        """Tokenise these texts.

        `pieces` caches words between calls. A word longer than the model's input is cut short.
        """
        if self._template:
            return [self._whole_conversation(spans, text) for text in texts]
        if spans.conversations:
            raise DimprobeError(
                "These texts are conversations, and the probe was fitted on plain texts. Give plain texts, or probe "
                "again with --chat."
            )
        if spans.written is not None:
            return self._as_written(spans, texts)
        sentences = list(map(spans.in_text, texts))
        self.learn(chain.from_iterable(sentences), pieces)
        tokenised, capacity = [], self.capacity
        for text, forms in zip(texts, sentences, strict=True):
            words = [pieces[form][:capacity] for form in forms]
            cuts = [0, *accumulate(map(len, words))]
            tokenised.append(
                Tokenised(
                    list(chain.from_iterable(words)), int(spans.starts[text]), list(pairwise(cuts)), cuts
                )
            )
        return tokenised

    def too_long(self, spans: Spans) -> list[int]:
        if self._template:
            lengths = [len(self._conversation(spans, text).tokens) for text in range(spans.input_count)]
        elif spans.written is None:
            pieces = self.learn(spans.forms, {})
            lengths = [sum(len(pieces[form]) for form in words) for words in spans.by_text()]
        else:
            lengths = [len(self.encode([text])[0]) for text in spans.written]
        return [text for text, length in enumerate(lengths) if self.capacity and length > self.capacity]

    def without_subtokens(self, spans: Spans) -> list[int]:
        pieces: Pieces = {}
        return [
            span
            for texts in np.array_split(np.arange(spans.input_count), spans.input_count // 1000 + 1)
            for text in self.tokenise(spans, texts.tolist(), pieces)
            for span, (start, stop) in enumerate(text.ranges, text.first_span)
            if start >= stop
        ]

    def spelt_out(self, texts: Iterable[str]) -> dict[str, int]:
        """How often each special token stands in the texts, where it would be read as ordinary characters."""
        if self.is_chat or self._format.special_tokens:
            return {}
        whole = "\n".join(texts)
        return {
            text: count for text in self.special.values() if text.strip() and (count := whole.count(text))
        }

    def marked(self, spans: Spans, span: int, pooling: str) -> str:
        """The span's text as the model is given it: a dot between sub-tokens, and ⟦ ⟧ around those that are pooled."""
        (text,) = self.tokenise(spans, [int(spans.input_of(np.array(span)))], {})
        pooled = {
            len(self.opening) + at
            for own, start, stop, _ in text.pooled(pooling)
            if own == span
            for at in range(start, stop)
        }
        runs = []
        tokens = enumerate([*self.opening, *text.tokens, *self.closing])
        for is_pooled, run in groupby(tokens, lambda each: each[0] in pooled):
            shown = [repr(self.decode([token]))[1:-1] for _, token in run]
            if len(shown) > 3 * _SHOWN_AT_EACH_END:
                shown[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [
                    f"({len(shown) - 2 * _SHOWN_AT_EACH_END:,} more)"
                ]
            runs.append(("⟦{}⟧" if is_pooled else "{}").format("·".join(shown)))
        return "·".join(runs)

    def _conversation(self, spans: Spans, text: int) -> Tokenised:
        assert self._template
        assert spans.written is not None
        messages, speaker = messages_of(spans.text(text)), self._format.tokens
        if not spans.written[text].strip():
            return Tokenised([], text, [(0, 0)], [0])
        prompted = self._format.chat and messages[-1].role != "assistant"
        tokens, contents = self._template.encode(messages, prompted=prompted)
        said = list(zip(messages, contents, strict=True))
        turns = [(start, stop) for message, (start, stop) in said if message.role == speaker and start < stop]
        if speaker == "all":
            turns = [(0, len(tokens))]
        elif speaker == "assistant" and prompted:
            turns.append((len(tokens) - 1, len(tokens)))  # Where the answer would begin.
        whole = (turns[0][0], turns[-1][1]) if turns else (0, 0)
        spoken = (start for message, (start, stop) in said if message.role != "system" and start < stop)
        return Tokenised(tokens, text, [whole], [0, len(tokens)], turns, next(spoken, 0))

    def _whole_conversation(self, spans: Spans, text: int) -> Tokenised:
        tokenised = self._conversation(spans, text)
        if self.capacity and len(tokenised.tokens) > self.capacity:
            raise dataset_error(
                f"Conversation {text + 1}, {excerpt(spans.forms[text], 40)!r}, has {len(tokenised.tokens):,} "
                f"sub-tokens, and the model takes {self.capacity:,}. Shorten it, or when probing add "
                "--long-sentences drop."
            )
        return tokenised

    def _check_offsets(self) -> None:
        if not self._tokenizer.is_fast:
            raise DimprobeError(
                "This model's tokenizer cannot tell where in a text each sub-token is. Give the texts as lists of "
                "words, or use another model.",
                field="model",
            )

    def _plain(self, written: list[str]) -> list[list[tuple[int, int, int]]]:
        """Each text's sub-tokens with their characters' places, without the opening and the closing."""
        self._check_offsets()
        as_text = not self._format.special_tokens
        encoded = self._tokenizer(
            written,
            add_special_tokens=False,
            return_offsets_mapping=True,
            split_special_tokens=as_text,
            **_BARE,
        )
        spellings, texts = self._spellings if as_text else {}, []
        for ids, places in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            # A text that brings its own opening or closing does not get a second.
            start, stop = 0, len(ids)
            if not as_text and ids[: len(self.opening)] == self.opening:
                start += len(self.opening)
            if not as_text and ids[-len(self.closing) :] == self.closing:
                stop -= len(self.closing)
            own = zip(ids[start:stop], places[start:stop], strict=True)
            texts.append(
                [(piece, low, high) for token, (low, high) in own for piece in spellings.get(token, [token])]
            )
        return texts

    def _as_written(self, spans: Spans, texts: Sequence[int]) -> list[Tokenised]:
        assert spans.written is not None
        assert spans.offsets is not None
        written = [spans.written[text] for text in texts]
        tokenised = []
        for text, string, spelt in zip(texts, written, self._plain(written), strict=True):
            tokens, starts, ends = (
                map(list, zip(*spelt, strict=True)) if spelt and string.strip() else ([], [], [])
            )
            first, stop = spans.starts[text : text + 2].tolist()
            # A sub-token of white space may have no width, and belongs to a whole text all the same.
            ranges = [
                (0, len(tokens))
                if end - start == len(string)
                else (bisect_right(ends, start), bisect_left(starts, end))
                for start, end in spans.offsets[first:stop].tolist()
            ]
            tokenised.append(Tokenised(tokens, first, ranges, range(len(tokens) + 1)))
        return tokenised

    def encode(self, texts: Iterable[str], *, special_tokens: bool = False) -> list[list[int]]:
        """`special_tokens` adds those that the tokenizer puts around a text."""
        if not (batch := list(texts)):
            return []
        as_text = not self._format.special_tokens
        return self._tokenizer(
            batch, add_special_tokens=special_tokens, split_special_tokens=as_text, **_BARE
        ).input_ids

    def _find_word_start(self) -> str:
        """A space where the tokenizer needs one to see a word as it would in running text."""
        running, first, second = self.encode(["the word", "the", "word"])
        return "" if running == first + second else " "

    def _find_special_tokens(self) -> tuple[list[int], list[int]]:
        (bare,), (wrapped,) = self.encode(["word"]), self.encode(["word"], special_tokens=True)
        start = next(at for at in range(len(wrapped) + 1) if wrapped[at : at + len(bare)] == bare)
        return wrapped[:start], wrapped[start + len(bare) :]
