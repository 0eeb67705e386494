"""Sub-tokens as people read them."""

from itertools import accumulate, pairwise

from probing.data.inputs import Spans
from probing.encoders.hf.subtokens import SpanTokenizer

_LONGEST_CHARACTER = 4  # bytes


class Speller:
    def __init__(self, tokenizer: SpanTokenizer) -> None:
        self._tokenizer, self._word_start = tokenizer._tokenizer, tokenizer._word_start
        self.size = len(self._tokenizer)
        (self._plain,) = tokenizer.encode(["a"])

    def spelt(self, spans: Spans, text: int, tokens: list[int]) -> list[str]:
        """Each sub-token's part of the text. The first sub-token of a split character has it, and the rest nothing.

        The text's own characters are used where they line up, since decoding may lose case, accents and spacing.
        """
        is_words = spans.written is None
        strings = (
            [spans.written[text]]
            if spans.written
            else [self._word_start + form for form in spans.in_text(text)]
        )
        if not (self._tokenizer.is_fast and tokens):
            return self._decoded(tokens)
        encoded = self._tokenizer(
            strings,
            add_special_tokens=False,
            return_offsets_mapping=True,
            split_special_tokens=True,
            verbose=False,
        )
        if [token for ids in encoded["input_ids"] for token in ids] != tokens:
            return self._decoded(tokens)
        parts: list[str] = []
        for string, offsets in zip(strings, encoded["offset_mapping"], strict=True):
            cuts = [0, *accumulate((end for _, end in offsets[:-1]), max), len(string)] if offsets else []
            space = " " * (is_words and not self._word_start and bool(parts))
            parts += [space * (at == 0) + string[start:end] for at, (start, end) in enumerate(pairwise(cuts))]
        return parts

    def entry(self, token: int) -> str:
        """As it would go on a text, so with a space if it starts a word. A part of a character keeps its own name."""
        text = self._going_on([token])
        return text if text and "\ufffd" not in text else self._tokenizer.convert_ids_to_tokens(token)

    def _decoded(self, tokens: list[int]) -> list[str]:
        parts, done = [], 0
        for stop in range(1, len(tokens) + 1):
            text = self._going_on(tokens[done:stop]) if done else self._decode(tokens[:stop])
            if not text.endswith("\ufffd") or stop - done >= _LONGEST_CHARACTER or stop == len(tokens):
                parts += [text, *[""] * (stop - done - 1)]
                done = stop
        return parts

    def _going_on(self, tokens: list[int]) -> str:
        """At the start of a text, many tokenizers would drop the space."""
        return self._decode([*self._plain, *tokens]).removeprefix(self._decode(self._plain))

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
