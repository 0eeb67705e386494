"""Conversations to sub-tokens, through a model's chat template."""

import inspect
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from os.path import commonprefix
from typing import Any

from probing.data.inputs import CALL_KEYS, REASONING_KEYS, Conversation
from probing.errors import DimprobeError, first_line
from probing.schema.probe_request import PINNED_DATE, TextFormat

Stretch = tuple[int, int]
"""A range of positions, as (start, stop)."""

Messages = list[dict[str, Any]]
_PLACEHOLDER = "\ue000"
# DeepSeek's tokenizers have such markers among their ordinary added tokens.
_CONTROL_TOKEN = re.compile(r"<[|｜].+[|｜]>")
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPEN_THOUGHT = re.compile(r"<think>\s*$")


def mark_control_tokens(tokenizer: Any) -> None:
    """Make special the markers that the chat template writes, so that a message that spells one out cannot forge it."""
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()
    markers = [each for each in added if not each.special and _CONTROL_TOKEN.fullmatch(each.content)]
    if markers := [each for each in markers if each.content in str(tokenizer.chat_template)]:
        tokenizer.add_tokens(markers, special_tokens=True)


def after_reasoning(reply: str) -> str:
    """The answer in what a reasoning model wrote."""
    return reply.rpartition("</think>")[2]


class ChatTemplate:
    """The tokenizer's own template, which only transformers renders, in its sandbox."""

    def __init__(self, tokenizer: Any, special: Mapping[int, str], text_format: TextFormat) -> None:
        if not tokenizer.chat_template:
            raise DimprobeError(
                "This model has no chat template, so it cannot read conversations. Use its chat or instruct "
                "version, or give plain texts and leave out --chat.",
                field="model",
            )
        if (
            taken := text_format.template_options.keys()
            & inspect.signature(tokenizer.apply_chat_template).parameters
        ):
            raise DimprobeError(
                f"{min(taken)} is no option of a template. Leave it out.", field="template_options"
            )
        self._tokenizer, self._special = tokenizer, special
        self._options = text_format.template_options
        self._today = datetime.fromisoformat(text_format.date or PINNED_DATE)

    def encode(self, conversation: Conversation, *, prompted: bool) -> tuple[list[int], list[Stretch]]:
        """The ids of `apply_chat_template`, and each message's content in them. `prompted` adds the prompt to answer.

        The ids differ only where a content spells out a special token, which stays text.
        """
        messages = [message.as_given() for message in conversation.messages]
        render = partial(self._render, tools=json.loads(conversation.tools or "null"))
        text = render(messages, prompted)
        contents = [
            _place_of(number, messages, partial(render, prompted=prompted), text)
            for number in range(len(messages))
        ]
        if prompted and not self._options.get("enable_thinking"):
            text += _up_to_the_answer(messages, render, text)
        found = self._tokens(text, 0, len(text), as_text=False)
        forged = {
            at
            for at, (token, start, end) in enumerate(found)
            if token in self._special
            for message, (low, high) in zip(conversation.messages, contents, strict=True)
            if start < high and low < end and self._special[token] in str(message)
        }
        if forged:
            found = list(self._respelt(text, found, forged))
        tokens, starts, ends = ([each[part] for each in found] for part in range(3))
        return tokens, [
            (bisect_right(ends, low), bisect_left(starts, high)) if low < high else (0, 0)
            for low, high in contents
        ]

    def _render(self, messages: Messages, prompted: bool, tools: Any) -> str:
        try:
            # A template that prints the date would otherwise give other vectors each day.
            template = _DATE.sub(
                lambda call: repr(self._today.strftime(call[2])),
                self._tokenizer.get_chat_template(None, tools),
            )
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=prompted,
                **self._options,
            )
        except Exception as error:  # A template raises what it likes.
            roles = ", ".join(message["role"] for message in messages[:8])
            raise DimprobeError(
                f"The model's chat template fails on a conversation whose roles begin {roles}: "
                f"{first_line(error)[:200]}. Give the roles that it takes, or use another model.",
                field="model",
            ) from None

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


def _place_of(number: int, messages: Messages, render: Callable[[Messages], str], text: str) -> Stretch:
    """Where a message's content lies in the rendered text, with any reasoning and tool calls.

    It is found by replacing it and comparing, since a search would fail where the template trims it.
    """
    own = messages[number]

    def rendered_without(*keys: str) -> str:
        changed = {key: value for key, value in own.items() if key not in keys} | {"content": _PLACEHOLDER}
        return render([*messages[:number], changed, *messages[number + 1 :]])

    try:
        other = rendered_without(*REASONING_KEYS, *CALL_KEYS)
    except DimprobeError:  # The template wants a call before a tool's answer.
        other = rendered_without(*REASONING_KEYS)
    if other == text and own["content"]:
        raise DimprobeError(
            f"The model's chat template drops the messages of the role {own['role']}. Give them a role that it "
            "takes, or move their text into the user's turn.",
            field="dataset",
        )
    start = len(commonprefix([text, other]))  # noqa: RUF071 (characters are meant)
    return start, len(text) - len(commonprefix([text[start:][::-1], other[start:][::-1]]))  # noqa: RUF071


def _up_to_the_answer(messages: Messages, render: Callable[[Messages, bool], str], prompt: str) -> str:
    """What a reasoning model's prompt lacks for the answer to come next: the end of a thought, or an empty one."""
    with suppress(DimprobeError):
        replied = render([*messages, {"role": "assistant", "content": _PLACEHOLDER}], False)
        before, found, _ = replied.partition(_PLACEHOLDER)
        if found and before.startswith(prompt) and before[len(prompt) :].strip():
            return before[len(prompt) :]
    return "\n</think>\n\n" if _OPEN_THOUGHT.search(prompt) else ""
