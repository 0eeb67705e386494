"""Words to sub-tokens.

Each distinct form is tokenised by itself and the pieces are joined. A sub-token then cannot land on the
wrong word, whatever the tokenizer does with pre-split input, and a word with none shifts nobody.
"""

from collections.abc import Iterable
from typing import Any

from probing.data.dataset import Spans

Pieces = dict[str, list[int]]
"""The sub-tokens of each form."""


class WordTokenizer:
    def __init__(self, tokenizer: Any, positions: int | None) -> None:
        """`positions` is the longest input that the model takes, special tokens included."""
        self._tokenizer = tokenizer
        self._word_start = self._find_word_start()
        self.opening, self.closing = self._find_special_tokens()
        self.padding: int = tokenizer.pad_token_id or 0  # GPT-2 has none; padding is masked anyway.
        self.unknown: int | None = tokenizer.unk_token_id
        # split_special_tokens does not stop SentencePiece from reading the word "</s>" as the end of a text.
        self._spellings: dict[int, list[int]] = {
            token: tokenizer.convert_tokens_to_ids(list(text))
            for token, text in zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
            if token != self.unknown
        }
        self.capacity = None if positions is None else positions - len(self.opening) - len(self.closing)
        """The most sub-tokens of words that one input holds."""

    def description(self) -> object:
        """All that decides which sub-tokens a model is given."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else self._tokenizer.get_vocab()
        return [rules, self.opening, self.closing, self.capacity]

    def learn(self, words: Iterable[str], pieces: Pieces) -> Pieces:
        """Add these words to `pieces`, and return it."""
        forms = list({form for form in words if form not in pieces})
        for form, ids in zip(forms, self._encode(self._word_start + form for form in forms), strict=True):
            if not self._spellings.keys().isdisjoint(ids):
                ids = [piece for token in ids for piece in self._spellings.get(token, [token])]
            pieces[form] = ids if form.strip() else []
        return pieces

    def too_long(self, spans: Spans) -> list[int]:
        pieces = self.learn(spans.forms, {})
        lengths = (sum(len(pieces[form]) for form in words) for words in spans.by_text())
        return [text for text, length in enumerate(lengths) if self.capacity and length > self.capacity]

    def _encode(self, texts: Iterable[str], *, special_tokens: bool = False) -> list[list[int]]:
        if not (batch := list(texts)):
            return []
        return self._tokenizer(
            batch,
            add_special_tokens=special_tokens,
            split_special_tokens=True,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]

    def _find_word_start(self) -> str:
        """A space where the tokenizer needs one to see a word as it would in running text."""
        running, first, second = self._encode(["the word", "the", "word"])
        return "" if running == first + second else " "

    def _find_special_tokens(self) -> tuple[list[int], list[int]]:
        (bare,), (wrapped,) = self._encode(["word"]), self._encode(["word"], special_tokens=True)
        start = next(at for at in range(len(wrapped) + 1) if wrapped[at : at + len(bare)] == bare)
        return wrapped[:start], wrapped[start + len(bare) :]
