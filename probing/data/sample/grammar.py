"""Random English sentences with their UD annotation: grammatical, if not always sensible."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from random import Random
from typing import Self, TypeVar

from probing.data.sample import lexicon
from probing.data.sample.lexicon import Lexeme
from probing.io.disk import caching, replacing
from probing.io.downloads import stored_folder


@dataclass(eq=False)
class Node:
    """A word with all that depends on it."""

    form: str
    lemma: str
    upos: str
    features: dict[str, str] = field(default_factory=dict)
    relation: str = "root"
    head: "Node | None" = None
    left: list["Node"] = field(default_factory=list)
    right: list["Node"] = field(default_factory=list)

    def prepend(self, dependent: "Node", relation: str) -> Self:
        dependent.head, dependent.relation = self, relation
        self.left.insert(0, dependent)
        return self

    def append(self, dependent: "Node", relation: str) -> Self:
        dependent.head, dependent.relation = self, relation
        self.right.append(dependent)
        return self

    def words(self) -> list["Node"]:
        before = [word for dependent in self.left for word in dependent.words()]
        after = [word for dependent in self.right for word in dependent.words()]
        return [*before, self, *after]


def leaf(form: str, upos: str, **features: str) -> Node:
    return Node(form, form, upos, features)


def to_conllu(root: Node, sentence_id: str) -> str:
    words = root.words()
    rows, text = [], ""
    for number, word in enumerate(words, 1):
        form = word.form.capitalize() if number == 1 else word.form
        joined = number < len(words) and words[number].upos == "PUNCT"
        text += form if joined else f"{form} "
        feats = "|".join(f"{name}={value}" for name, value in sorted(word.features.items())) or "_"
        head = words.index(word.head) + 1 if word.head else 0
        misc = "SpaceAfter=No" if joined else "_"
        cells = (number, form, word.lemma, word.upos, "_", feats, head, word.relation, "_", misc)
        rows.append("\t".join(map(str, cells)))
    return "\n".join([f"# sent_id = {sentence_id}", f"# text = {text.rstrip()}", *rows, "", ""])


Item = TypeVar("Item")

_LIVING = lexicon.PEOPLE + lexicon.ANIMALS
_VERBS = [
    *((verb, lexicon.THINGS) for verb in lexicon.VERBS_ON_THINGS),
    *((verb, _LIVING) for verb in lexicon.VERBS_ON_PEOPLE),
    *((verb, []) for verb in lexicon.VERBS_ALONE),
]
_PRONOUNS = [
    ("I", "1", "Sing"),
    ("we", "1", "Plur"),
    ("he", "3", "Sing"),
    ("she", "3", "Sing"),
    ("they", "3", "Plur"),
]


class Grammar:
    """Uses only `Random.random`, the one method whose sequence Python promises never to change."""

    def __init__(self, seed: int) -> None:
        self._random = Random(seed).random
        self._decks: dict[Hashable, list[int]] = {}

    def sentence(self) -> Node:
        tense = self._pick(("Past", "Pres"))
        root = self._clause(tense)
        shape = self._pick(("plain", "plain", "opened", "placed", "joined", "joined", "before", "after"))
        if shape == "opened":
            opener = leaf(self._pick(lexicon.OPENERS), "ADV")
            root.prepend(opener.append(leaf(",", "PUNCT"), "punct"), "advmod")
        elif shape == "placed":
            root.prepend(self._place(), "obl")
        elif shape == "joined":
            # The tenses may differ, so one verb does not give the other away.
            second = self._clause(self._pick(("Past", "Pres")))
            second.prepend(leaf(self._pick(("and", "but")), "CCONJ"), "cc")
            root.append(second.prepend(leaf(",", "PUNCT"), "punct"), "conj")
        elif shape != "plain":
            second = self._clause(tense).prepend(leaf(self._pick(lexicon.SUBORDINATORS), "SCONJ"), "mark")
            if shape == "before":
                root.prepend(second.append(leaf(",", "PUNCT"), "punct"), "advcl")
            else:
                root.append(second, "advcl")
        return root.append(leaf(".", "PUNCT"), "punct")

    def _clause(self, tense: str) -> Node:
        if self._chance(0.35):
            form, person, number = self._pick(_PRONOUNS)
            subject = leaf(form, "PRON", Case="Nom", Number=number, Person=person, PronType="Prs")
        else:
            subject, person = self._noun_phrase(lexicon.PEOPLE), "3"
            number = subject.features["Number"]
            if self._chance(0.12):
                relative = self._predicate(self._pick(("Past", "Pres")), person, number)
                subject.append(relative.prepend(leaf("who", "PRON", PronType="Rel"), "nsubj"), "acl:relcl")
            elif self._chance(0.12):
                # A noun of either number now stands between the subject and its verb.
                subject.append(self._place(), "nmod")
        return self._predicate(tense, person, number).prepend(subject, "nsubj")

    def _predicate(self, tense: str, person: str, number: str) -> Node:
        bare = self._chance(0.08)
        lexeme, objects = self._draw(("verb", bare, tense), _VERBS)
        if not bare:
            verb = _finite(lexeme, "VERB", tense, person, number)
            if self._chance(0.15):
                verb.prepend(leaf(self._pick(lexicon.ADVERBS), "ADV"), "advmod")
        elif self._chance(0.5):
            verb = leaf(lexeme.lemma, "VERB", VerbForm="Inf")
            verb.prepend(leaf(self._pick(lexicon.MODALS), "AUX", VerbForm="Fin"), "aux")
        else:
            verb = leaf(lexeme.lemma, "VERB", VerbForm="Inf").prepend(
                leaf("not", "PART", Polarity="Neg"), "advmod"
            )
            verb.prepend(_finite(Lexeme("do", "did"), "AUX", tense, person, number), "aux")
        if objects:
            verb.append(self._noun_phrase(objects), "obj")
        if self._chance(0.08 if objects else 0.5):
            verb.append(self._place(), "obl")
        return verb

    def _place(self) -> Node:
        return self._noun_phrase(lexicon.PLACES).prepend(
            leaf(self._pick(lexicon.PREPOSITIONS), "ADP"), "case"
        )

    def _noun_phrase(self, nouns: Sequence[Lexeme]) -> Node:
        number = self._pick(("Sing", "Plur"))
        lexeme = self._draw((nouns[0], len(nouns), number), nouns)
        noun = Node(
            lexeme.lemma if number == "Sing" else lexeme.inflected, lexeme.lemma, "NOUN", {"Number": number}
        )
        if self._chance(0.2):
            adjectives = lexicon.LIVING_ADJECTIVES if lexeme in _LIVING else lexicon.THING_ADJECTIVES
            noun.prepend(leaf(self._pick(adjectives), "ADJ", Degree="Pos"), "amod")
        return self._determine(noun, number)

    def _determine(self, noun: Node, number: str) -> Node:
        kind = self._pick(("the", "the", "the", "possessed", "pointed", "indefinite", "indefinite"))
        if kind == "the":
            return noun.prepend(leaf("the", "DET", Definite="Def", PronType="Art"), "det")
        if kind == "possessed":
            owner = leaf(
                self._pick(("my", "our", "your", "her", "their")), "PRON", Poss="Yes", PronType="Prs"
            )
            return noun.prepend(owner, "nmod:poss")
        if kind == "pointed":
            lemma, plural = self._pick((("this", "these"), ("that", "those")))
            form = lemma if number == "Sing" else plural
            return noun.prepend(Node(form, lemma, "DET", {"Number": number, "PronType": "Dem"}), "det")
        if number == "Sing":
            form = "an" if noun.words()[0].form[0] in "aeiou" else "a"
            return noun.prepend(Node(form, "a", "DET", {"Definite": "Ind", "PronType": "Art"}), "det")
        if self._chance(0.4):
            noun.prepend(leaf(self._pick(lexicon.NUMERALS), "NUM", NumType="Card"), "nummod")
        return noun

    def _chance(self, probability: float) -> bool:
        return self._random() < probability

    def _pick(self, items: Sequence[Item]) -> Item:
        return items[int(self._random() * len(items))]

    def _draw(self, deck: Hashable, items: Sequence[Item]) -> Item:
        """Every item comes up before any comes twice, so a small split still has many types."""
        if not self._decks.get(deck):
            self._decks[deck] = sorted(range(len(items)), key=lambda _: self._random())
        return items[self._decks[deck].pop()]


def _finite(lexeme: Lexeme, upos: str, tense: str, person: str, number: str) -> Node:
    if tense == "Past":
        form = lexeme.inflected
    elif (person, number) == ("3", "Sing"):
        form = "does" if lexeme.lemma == "do" else lexicon.with_s(lexeme.lemma)
    else:
        form = lexeme.lemma
    features = {"Mood": "Ind", "Number": number, "Person": person, "Tense": tense, "VerbForm": "Fin"}
    return Node(form, lexeme.lemma, upos, features)


_SENTENCES = {"train": 400, "dev": 210, "test": 210}


def sample_folder() -> Path:
    """Named by its content, so another version of the grammar never finds these files."""
    content = b"".join(_generate().values())
    folder = stored_folder(f"sample-{hashlib.sha256(content).hexdigest()[:12]}")
    if not folder.is_dir():
        with caching(folder), replacing(folder) as draft:
            draft.mkdir()
            for name, text in _generate().items():
                (draft / name).write_bytes(text)
    return folder


@cache
def _generate() -> dict[str, bytes]:
    files = {}
    for seed, (split, size) in enumerate(_SENTENCES.items()):
        grammar = Grammar(seed)
        sentences = (to_conllu(grammar.sentence(), f"generated-{split}-{n}") for n in range(1, size + 1))
        files[f"en_sample-ud-{split}.conllu"] = "".join(sentences).encode()
    return files
