"""Texts and conversations to sub-tokens.

Where a text is a list of words, each distinct form is tokenised by itself and the pieces are joined. A sub-token
then cannot land on the wrong word, whatever the tokenizer does with pre-split input, and a word with none shifts
nobody. A text as written is tokenised whole, and its spans are found by their characters. A conversation goes through
the model's chat template, and is one span.
"""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probing.data.inputs import JOINT, Spans, Text, as_conversation
from probing.data.values import numbered
from probing.encoders.hf.chat import ChatTemplate, Stretch, mark_control_tokens
from probing.errors import DimprobeError, dataset_error
from probing.schema.probe_request import TextFormat
from probing.wording import excerpt

Pieces = dict[str, list[int]]
"""The sub-tokens of each form."""

_BARE = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
_SHOWN_AT_EACH_END = 12


def pooled_part(start: int, stop: int, pooling: str) -> Stretch:
    """The positions of an example that this pooling reads."""
    return stop - 1 if pooling == "last" else start, start + 1 if pooling == "first" else stop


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
    """For a conversation or a pair, the stretches that a mean or a maximum pools."""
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
        if self.turns and pooling not in ("first", "last"):
            whole = sum(stop - start for start, stop in self.turns)
            yield from ((self.first_span, start, stop, whole) for start, stop in self.turns)
            return
        for span, (start, stop) in enumerate(self.ranges, self.first_span):
            if start < stop:
                first, end = pooled_part(start, stop, pooling)
                yield span, first, end, end - first


class SpanTokenizer:
    def __init__(self, tokenizer: Any, positions: int | None) -> None:
        """`positions` is the longest input that the model takes, special tokens included."""
        mark_control_tokens(tokenizer)
        self._tokenizer = tokenizer
        self.text_format = TextFormat()
        self._template: ChatTemplate | None = None
        self._word_start = self._find_word_start()
        self.opening, self.closing = self._find_special_tokens()
        self.positions, self.cuts_conversations = positions, False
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
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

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
        reader.text_format = text_format
        if text_format.template is not None:
            self._check_offsets()
            # A template writes all the special tokens that its model wants.
            reader._template = ChatTemplate(self._tokenizer, self.special, text_format)
            reader.opening = []
            reader.closing = []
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
            return self._template.encode(as_conversation(text), prompted=True)[0]
        return [*self.opening, *(token for token, _, _ in self._plain([JOINT.sub("\n", str(text))])[0])]

    def said(self, text: Text) -> tuple[list[int], Sequence[int]]:
        """The input for a text, and the positions of its own words. In a chat those are the replies, if it has any."""
        if not self._template:
            tokens = self.prompt(text)
            return tokens, range(len(self.opening), len(tokens))
        messages = as_conversation(text).messages
        tokens, contents = self._template.encode(as_conversation(text), prompted=False)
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
        if self.is_chat or self.text_format.special_tokens:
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
        conversation, speaker = as_conversation(spans.text(text)), self.text_format.tokens
        messages = conversation.messages
        if not spans.written[text].strip():
            return Tokenised([], text, [(0, 0)], [0])
        prompted = self.text_format.chat and messages[-1].role != "assistant"
        tokens, contents = self._template.encode(conversation, prompted=prompted)
        said = list(zip(messages, contents, strict=True))
        turns = [
            (start, stop)
            for message, (start, stop) in said
            if speaker in ("all", message.role) and start < stop
        ]
        if speaker == "template":
            turns = [(0, len(tokens))]
        elif speaker == "assistant" and prompted:
            turns.append((len(tokens) - 1, len(tokens)))  # Where the answer would begin.
        whole = (turns[0][0], turns[-1][1]) if turns else (0, 0)
        if speaker == "all":  # Its first and last sub-tokens are the template's.
            whole = (0, len(tokens))
        spoken = (start for message, (start, stop) in said if message.role != "system" and start < stop)
        return Tokenised(tokens, text, [whole], [0, len(tokens)], turns, next(spoken, 0))

    def _whole_conversation(self, spans: Spans, text: int) -> Tokenised:
        tokenised = self._conversation(spans, text)
        if self.cuts_conversations:
            return replace(tokenised, cuts=range(len(tokenised.tokens) + 1))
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
        as_text = not self.text_format.special_tokens
        encoded = self._tokenizer(
            written,
            add_special_tokens=False,
            return_offsets_mapping=self._tokenizer.is_fast,
            # ESM's would then no longer split its residues. Special tokens are spelt out below all the same.
            split_special_tokens=as_text and self._tokenizer.is_fast,
            **_BARE,
        )
        # A tokenizer without offsets, such as ESM's, still serves for whole texts.
        offsets = encoded.get("offset_mapping") or [[(0, 0)] * len(ids) for ids in encoded["input_ids"]]
        spellings, texts = self._spellings if as_text else {}, []
        for ids, places in zip(encoded["input_ids"], offsets, strict=True):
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
        if any(JOINT.search(spans.written[text]) for text in texts):
            return [self._pair(spans.written[text], int(spans.starts[text])) for text in texts]
        written = [spans.written[text] for text in texts]
        if any(spans.in_text(text) != [string] for text, string in zip(texts, written, strict=True)):
            self._check_offsets()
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

    def _pair(self, text: str, span: int) -> Tokenised:
        """A text of two parts, which are a pair if the tokenizer has a separator, and otherwise two lines."""
        parts = JOINT.split(text, maxsplit=1) if self.between else [JOINT.sub("\n", text)]
        first, *rest = ([token for token, _, _ in spelt] for spelt in self._plain(parts))
        tokens = [*first, *self.between, *rest[0]] if rest else first
        turns = [(0, len(first)), (len(first) + len(self.between), len(tokens))]
        turns = [(start, stop) for start, stop in turns if start < stop]
        return Tokenised(tokens, span, [(0, len(tokens) if turns else 0)], range(len(tokens) + 1), turns)

    @cached_property
    def between(self) -> list[int]:
        """The special tokens that the tokenizer puts between the two texts of a pair."""
        if self._tokenizer.sep_token_id is None:
            return []
        pair = self._tokenizer("word", "word")["input_ids"]
        inner = pair[len(self.opening) : len(pair) - len(self.closing)]
        return [token for token in inner if token in self._tokenizer.all_special_ids]

    @property
    def segment_end(self) -> int | None:
        """The token after which BERT and its like mark the positions as the second text's."""
        return self._tokenizer.sep_token_id if "token_type_ids" in self._tokenizer.model_input_names else None

    def are_templated(self, texts: Sequence[str]) -> bool:
        """Whether most texts begin with a special token, as those do that were put into the model's format."""
        starts = tuple(text for text in self.special.values() if text.strip())
        return 2 * sum(text.lstrip().startswith(starts) for text in texts) > len(texts)

    def input_numbers(self, spans: Spans) -> list[int]:
        """A number for each conversation, which those with the same sub-tokens share."""
        return numbered(
            tuple(self._conversation(spans, text).tokens) for text in range(spans.input_count)
        ).tolist()

    def encode(self, texts: Iterable[str], *, special_tokens: bool = False) -> list[list[int]]:
        """`special_tokens` adds those that the tokenizer puts around a text."""
        if not (batch := list(texts)):
            return []
        as_text = not self.text_format.special_tokens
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
