"""The label schemas: how a word's annotation becomes attributes and values."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Protocol

from conllu.parser import parse_dict_value

from probing.data.conllu.words import NO_VALUE, Part
from probing.data.labels import unimorph
from probing.data.labels.conventions import Word, rules_for

Labels = Mapping[str, str]


class Schema(Protocol):
    on_request: tuple[str, ...]
    """Attributes that are probed only when named."""

    def label(self, parts: Sequence[Part]) -> Labels:
        """The labels of a word, which has several parts if it is a multiword token."""


class UdSchema:
    """UD's own features, with UPOS and DEPREL."""

    on_request: tuple[str, ...] = ("UPOS", "DEPREL")

    def label(self, parts: Sequence[Part]) -> Labels:
        pairs: list[tuple[str, str]] = []
        for part in parts:
            pairs += single_features(part.feats).items()
            if part.upos != NO_VALUE:
                pairs.append(("UPOS", part.upos))
            if part.deprel != NO_VALUE:
                pairs.append(("DEPREL", part.deprel))
        return agreed(pairs)


class UnimorphSchema:
    """The paper's labels, from UD's features or from tags that were converted already."""

    on_request: tuple[str, ...] = (unimorph.PART_OF_SPEECH,)

    def __init__(self, language: str | None) -> None:
        self.removed: set[str] = set()
        """Attributes that the language's conventions have taken from a word so far."""
        self._rules = rules_for(language)
        self._known: dict[tuple[str, str, str], Labels] = {}

    def label(self, parts: Sequence[Part]) -> Labels:
        if len(parts) == 1:
            return self._label_part(parts[0])
        labels: dict[str, str] = {}
        carried_twice: set[str] = set()
        for own in map(self._label_part, parts):
            carried_twice |= labels.keys() & own.keys()
            labels.update(own)
        return {attribute: value for attribute, value in labels.items() if attribute not in carried_twice}

    def _label_part(self, part: Part) -> Labels:
        key = part.upos, part.feats, part.ending
        if key not in self._known:
            tags = unimorph.split_tags(part.feats) if is_converted(part.feats) else self._convert(part)
            labels = agreed([(name, tag) for tag in tags if (name := unimorph.attribute_of(tag))])
            if pos := unimorph.part_of_speech(part.upos):
                labels.setdefault(unimorph.PART_OF_SPEECH, pos)
            self._known[key] = labels
        return self._known[key]

    def _convert(self, part: Part) -> set[str]:
        features = single_features(part.feats)
        word = Word(part.upos, features.get("VerbForm"), part.ending)
        tags = before = unimorph.tags_from_ud(features)
        for rule in self._rules:
            tags = rule.apply(word, tags)
        self.removed.update(filter(None, map(unimorph.attribute_of, before - tags)))
        return tags


def is_converted(feats: str) -> bool:
    """Whether a FEATS column holds UniMorph's `N;PL;MASC`."""
    return feats != NO_VALUE and "=" not in feats


@lru_cache(maxsize=1 << 14)
def single_features(feats: str) -> Labels:
    """The features that have exactly one value."""
    return agreed(list(filter(None, map(_single_feature, feats.split("|")))))


@lru_cache(maxsize=1 << 12)
def _single_feature(item: str) -> tuple[str, str] | None:
    pairs = (parse_dict_value(item) or {}).items()
    return next(((name, value) for name, value in pairs if value and "," not in value), None)


def agreed(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The names that are given one value, however many times."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for name in {name for name, value in pairs if values[name] != value}:
            del values[name]
    return values
