"""What a model is given, without labels: any kind of input, and texts and conversations as one such kind."""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.schema.fields import Medium

MAX_MESSAGES = 200
# Each joins the two parts of a text. It shows as a line break, and its invisible character marks the place.
PAIR = "\n\N{INVISIBLE SEPARATOR}"
REPLY = "\n\N{INVISIBLE PLUS}"
"""Between a question and its answer, which in a chat is the assistant's turn."""
JOINT = re.compile(f"{PAIR}|{REPLY}")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call")
# Any other key of a message, such as a time or a rating, is no part of the model's input.
_EXTRA_KEYS = (*REASONING_KEYS, *CALL_KEYS, "tool_call_id", "name")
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
    extras: str = ""
    """Any reasoning, tool calls and the like, as a JSON object."""

    def as_given(self) -> dict[str, Any]:
        """The message as a chat template takes it."""
        return {"role": self.role, "content": self.content, **json.loads(self.extras or "{}")}

    def __str__(self) -> str:
        return f"{self.role}: {self.content} {self.extras}" if self.extras else f"{self.role}: {self.content}"


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: str = ""
    """The tools on offer, as a JSON list."""

    def __str__(self) -> str:
        """A transcript, for whatever shows, groups or counts texts. A model is given the messages."""
        lines = [f"tools: {self.tools}"] if self.tools else []
        return "\n".join([*lines, *map(str, self.messages)])


Text = str | Conversation


def as_conversation(text: Text) -> Conversation:
    """A plain text is the user's turn, and any answer that is joined to it is the assistant's."""
    if isinstance(text, Conversation):
        return text
    turns = text.replace(PAIR, "\n").split(REPLY, maxsplit=1)
    return Conversation(tuple(map(Message, ("user", "assistant"), turns)))


def prompt_of(text: Text) -> str:
    """What several examples may share: the user's turns of a conversation, or the first part of a pair."""
    if isinstance(text, Conversation):
        return "\n".join(message.content for message in text.messages if message.role == "user") or str(text)
    return JOINT.split(text, maxsplit=1)[0]


def holds_messages(cell: Any) -> bool:
    cell = _parsed(cell)
    first = cell[0] if isinstance(cell, list | tuple | np.ndarray) and len(cell) else None
    return isinstance(first, Mapping) and any(speaker in first for speaker, _ in _KEYS)


def conversation_in(cell: Any, tools: Any = None) -> Conversation:
    """From messages with a role and content, or ShareGPT's from and value. The caller adds the place to an error."""
    cell = _parsed(cell)
    if not isinstance(cell, list | tuple | np.ndarray):
        raise DimprobeError(f"{cell!r:.40} is not a conversation. Give a list of messages like {_EXAMPLE}.")
    if len(cell) > MAX_MESSAGES:
        raise DimprobeError(f"this conversation is over the limit of {MAX_MESSAGES} messages. Split it.")
    messages = tuple(_message(entry, number) for number, entry in enumerate(cell, 1))
    offered = _parsed(tools)
    return Conversation(
        messages, _as_json(offered) if isinstance(offered, list | np.ndarray) and len(offered) else ""
    )


def _as_json(value: Any) -> str:
    """pandas gives the lists within a Parquet file as arrays."""
    return json.dumps(
        value,
        ensure_ascii=False,
        default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each),
    )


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
    extras = {
        key: fields[key] for key in _EXTRA_KEYS if isinstance(fields.get(key), Sized) and len(fields[key])
    }
    if content is None and extras.keys() & CALL_KEYS:
        content, extras["content"] = "", None  # A template may tell no content from an empty one.
    if isinstance(content, list | np.ndarray) and all(
        isinstance(part, Mapping) and part.get("text") for part in content
    ):
        content = "".join(str(part["text"]) for part in content)
    # A template prints the role as it is, so a role must not be able to spell a special token.
    if not (isinstance(role, str) and re.fullmatch(r"\w[\w -]*", role) and isinstance(content, str)):
        raise DimprobeError(f"message {number} is {entry!r:.60}. Give a role and its text, as in {_EXAMPLE}.")
    return Message(_ROLES.get(role.lower(), role.lower()), content, _as_json(extras) if extras else "")


class Inputs(ABC):
    """Some inputs of a model, each with one or more examples that get a vector.

    The cache, the prefilter and the `Runner` know no more than this. A new kind of input subclasses it.
    """

    starts: NDArray[np.int64]
    """Each input's first example, and last the number of examples: (inputs + 1,)."""
    wanted: NDArray[np.bool_] | None
    """Where only some examples need a vector, a mask of those. An input with none of them is not read."""
    forms: list[str]
    """For each example, a key that its copies share."""

    @property
    @abstractmethod
    def medium(self) -> Medium: ...

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of all that decides the vectors."""

    @abstractmethod
    def take(self, inputs: NDArray[np.int64]) -> "Inputs":
        """Only these inputs, which are in ascending order."""

    @abstractmethod
    def preview(self, example: int) -> str:
        """What messages, tables and figures show of an example."""

    def as_texts(self) -> "Spans":
        """These inputs, for work that only text allows."""
        if not isinstance(self, Spans):
            raise DimprobeError(
                f"This needs text, and was given {self.medium}. Use a dataset of texts or words."
            )
        return self

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def input_count(self) -> int:
        return len(self.starts) - 1

    def input_of(self, examples: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.starts, examples, side="right") - 1

    def spread(self, by_input: NDArray[Any]) -> NDArray[Any]:
        """Give each example its input's entry."""
        return np.repeat(by_input, np.diff(self.starts))

    def wanting(self, examples: NDArray[np.int64]) -> Self:
        """A copy in which only these examples need a vector."""
        wanted = np.isin(np.arange(len(self)), examples)
        return replace(self, wanted=None if wanted.all() else wanted)  # type: ignore[type-var]


@dataclass(frozen=True)
class Spans(Inputs):
    """Texts, whose examples are stretches of them: words, marked spans, or each text whole."""

    forms: list[str]  # (spans,) the text of each
    starts: NDArray[np.int64]  # (texts + 1,) each text's first span, and last the number of spans
    written: list[str] | None = None
    """The texts, to be tokenised as written. None where a text is just its spans, which are then words."""
    offsets: NDArray[np.int64] | None = None
    """With `written`: each span's first character and the one after its last, (spans, 2). Spans may overlap."""

    wanted: NDArray[np.bool_] | None = None
    conversations: Mapping[int, Conversation] = field(default_factory=dict)
    """The texts that are conversations, by number. `written` has their transcripts."""

    @classmethod
    def of_words(cls, sentences: Iterable[Sequence[str]]) -> Self:
        sentences = list(sentences)
        return cls(list(chain.from_iterable(sentences)), np.cumsum([0, *map(len, sentences)]))

    @classmethod
    def of_whole_texts(cls, texts: Sequence[Text]) -> Self:
        written, offsets = list(map(str, texts)), np.zeros((len(texts), 2), np.int64)
        offsets[:, 1] = list(map(len, written))
        return cls(
            written, np.arange(len(texts) + 1), written, offsets, conversations=_conversations_in(texts)
        )

    @classmethod
    def within(cls, texts: Sequence[Text], offsets: Sequence[Sequence[tuple[int, int]]]) -> Self:
        """Each text comes with the starts and ends of its spans."""
        written = list(map(str, texts))
        forms = [
            text[start:end] for text, spans in zip(written, offsets, strict=True) for start, end in spans
        ]
        flat = np.array(list(chain.from_iterable(offsets)), np.int64).reshape(-1, 2)
        return cls(
            forms, np.cumsum([0, *map(len, offsets)]), written, flat, conversations=_conversations_in(texts)
        )

    @property
    def medium(self) -> Medium:
        return "text"

    @cached_property
    def digest(self) -> str:
        content = self.forms if self.offsets is None else [self.written, self.offsets.tolist()]
        wanted = [] if self.wanted is None else [np.flatnonzero(self.wanted).tolist()]
        # The transcripts hold the rest of a conversation, but do not show where one message ends.
        messages = [
            [(each.role, each.content) for each in own.messages] for own in self.conversations.values()
        ]
        return digest_of([content, self.starts.tolist(), *wanted, *messages])

    def blanked(self, texts: Collection[int]) -> "Spans":
        """Whole texts, with these ones emptied. The others keep their numbers."""
        gone = set(texts)
        return Spans.of_whole_texts(
            ["" if number in gone else text for number, text in enumerate(self.texts())]
        )

    def in_text(self, text: int) -> list[str]:
        return self.forms[self.starts[text] : self.starts[text + 1]]

    def by_text(self) -> list[list[str]]:
        return [self.forms[start:stop] for start, stop in pairwise(self.starts.tolist())]

    def text(self, number: int) -> Text:
        if self.written is None:
            return " ".join(self.in_text(number))
        return self.conversations.get(number, self.written[number])

    def texts(self) -> list[Text]:
        return list(map(self.text, range(self.input_count)))

    def preview(self, example: int) -> str:
        return self.forms[example]

    def context(self, span: int) -> tuple[str, str]:
        """The text before the span, and the text after it."""
        text = int(self.input_of(np.array(span)))
        if self.written is None or self.offsets is None:
            before = self.forms[self.starts[text] : span]
            after = self.forms[span + 1 : self.starts[text + 1]]
            return "".join(f"{form} " for form in before), "".join(f" {form}" for form in after)
        start, stop = self.offsets[span]
        return self.written[text][:start], self.written[text][stop:]

    def take(self, inputs: NDArray[np.int64]) -> "Spans":
        if self.offsets is None:
            return Spans.of_words(map(self.in_text, inputs))
        places = [self.offsets[self.starts[text] : self.starts[text + 1]].tolist() for text in inputs]
        return Spans.within([self.text(int(text)) for text in inputs], places)


def _conversations_in(texts: Sequence[Text]) -> dict[int, Conversation]:
    return {number: text for number, text in enumerate(texts) if isinstance(text, Conversation)}
