"""Conversations: lists of messages, as a chat model is given them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probing.errors import DimprobeError

MAX_MESSAGES = 200
_KEYS = ("role", "content"), ("from", "value")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_EXAMPLE = '{"role": "user", "content": "Hello"}'


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]

    def __str__(self) -> str:
        """A transcript, for whatever shows, groups or counts texts. A model is given the messages."""
        return "\n".join(f"{role}: {content}" for role, content in self.messages)


Text = str | Conversation


def messages_of(text: Text) -> tuple[Message, ...]:
    """A plain text is the user's turn."""
    return text.messages if isinstance(text, Conversation) else (Message("user", text),)


def holds_messages(cell: Any) -> bool:
    cell = _parsed(cell)
    first = cell[0] if isinstance(cell, list | tuple | np.ndarray) and len(cell) else None
    return isinstance(first, Mapping) and any(speaker in first for speaker, _ in _KEYS)


def conversation_in(cell: Any) -> Conversation:
    """From messages with a role and content, or ShareGPT's from and value. The caller adds the place to an error."""
    cell = _parsed(cell)
    if not isinstance(cell, list | tuple | np.ndarray):
        raise DimprobeError(f"{cell!r:.40} is not a conversation. Give a list of messages like {_EXAMPLE}.")
    if len(cell) > MAX_MESSAGES:
        raise DimprobeError(f"this conversation is over the limit of {MAX_MESSAGES} messages. Split it.")
    return Conversation(tuple(_message(entry, number) for number, entry in enumerate(cell, 1)))


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list as JSON, or as Python prints it."""
    if isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def _message(entry: Any, number: int) -> Message:
    fields = entry if isinstance(entry, Mapping) else {}
    role, content = next(
        ((fields[who], fields.get(what)) for who, what in _KEYS if fields.get(who)), (None, None)
    )
    if any(fields.get(key) is not None and len(fields[key]) for key in ("tool_calls", "function_call")):
        raise DimprobeError(f"message {number} calls a tool. Write the call into its content, as text.")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
        content = "".join(str(part["text"]) for part in content)
    # A template prints the role as it is, so a role must not be able to spell a special token.
    if not (isinstance(role, str) and re.fullmatch(r"\w[\w -]*", role) and isinstance(content, str)):
        raise DimprobeError(f"message {number} is {entry!r:.60}. Give a role and its text, as in {_EXAMPLE}.")
    return Message(_ROLES.get(role.lower(), role.lower()), content)
