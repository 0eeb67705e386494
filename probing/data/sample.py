"""Generated sample data: English sentences with UD annotation, and reviews with minimal pairs and prompts."""

import hashlib
import random
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from pathlib import Path
from random import Random
from typing import NamedTuple, Self, TypeVar

from probing.io.disk import caching, replacing
from probing.io.downloads import stored_folder

# ruff: noqa: SIM905 (a list would take a line for each word)


class Lexeme(NamedTuple):
    lemma: str
    inflected: str
    """A noun's plural, or a verb's past."""


def with_s(stem: str) -> str:
    if re.search("[^aeiou]y$", stem):
        return stem[:-1] + "ies"
    return stem + ("es" if re.search("(s|x|z|ch|sh)$", stem) else "s")


def _with_ed(stem: str) -> str:
    if re.search("[^aeiou]y$", stem):
        return stem[:-1] + "ied"
    return stem.removesuffix("e") + "ed"


def _inflected(regular: Callable[[str], str], text: str) -> list[Lexeme]:
    items = (item.partition("/") for item in text.split())
    return [Lexeme(stem, irregular or regular(stem)) for stem, _, irregular in items]


_nouns, _verbs = partial(_inflected, with_s), partial(_inflected, _with_ed)


PEOPLE = _nouns("""
    actor actress architect artist aunt baker banker barber boss boy brother builder butcher captain
    carpenter child/children clerk coach cook cousin customer dancer dentist doctor driver editor engineer
    farmer fisherman/fishermen friend gardener girl guard guest guide hero/heroes hunter judge king lady
    lawyer man/men mayor miner musician neighbour nurse officer painter passenger person/people pilot poet
    priest princess queen sailor scientist secretary singer sister soldier spy stranger student tailor
    teacher thief/thieves tourist uncle visitor waiter wife/wives witness woman/women worker writer
""")
ANIMALS = _nouns("""
    bear bird calf/calves cat deer/deer dog donkey duck fish/fish fox goat goose/geese horse monkey
    moose/moose mouse/mice ox/oxen pony rabbit salmon/salmon sheep/sheep wolf/wolves
""")
THINGS = _nouns("""
    aircraft/aircraft apple bag barrel basket bell bench bicycle blanket boat book boot bottle bowl box
    brick brush bucket bus cactus/cacti cake camera candle carpet cart chair clock coat coin compass cup
    curtain desk dish door dress drum egg engine envelope flag flower glass glove hammer hat jacket key
    knife/knives ladder lamp leaf/leaves lens letter loaf/loaves lock map mirror nail necklace parcel pencil
    photo picture pipe plant plate potato/potatoes ring rope scarf/scarves shelf/shelves shirt sign spoon
    stone table tent ticket tomato/tomatoes tooth/teeth toy wagon watch wheel window
""")
PLACES = _nouns("""
    bakery barn beach bridge castle cave church city cottage crossroads/crossroads factory farm fence field
    forest fountain garden gate harbour hill hospital hotel house lake library market museum office orchard
    park river road school shop station theatre tower tree village wall
""")

VERBS_ON_THINGS = _verbs("""
    borrow break/broke bring/brought build/built burn bury buy/bought carry catch/caught check
    choose/chose clean collect copy count cover crush cut/cut damage decorate deliver describe design destroy
    discover display drag/dragged draw/drew drop/dropped examine fetch find/found fix forget/forgot
    get/got grab/grabbed hang/hung hide/hid hit/hit hold/held inspect keep/kept kick leave/left lift
    lose/lost make/made mark measure mend move need notice order own pack paint polish pull push raise
    receive remove repair replace return sell/sold send/sent shake/shook share sketch split/split
    steal/stole store take/took test throw/threw touch use want wash weigh wipe wrap/wrapped
""")
VERBS_ON_PEOPLE = _verbs("""
    admire annoy avoid beat/beat blame call chase feed/fed follow frighten greet hear/heard help hurt/hurt
    ignore invite know/knew lead/led like love meet/met miss praise protect remember rescue see/saw
    surprise teach/taught thank trust understand/understood upset/upset visit wake/woke warn watch welcome
""")
VERBS_ALONE = _verbs("""
    appear argue arrive camp come/came complain cough cry dance drink/drank eat/ate fall/fell fight/fought
    hurry jump kneel/knelt laugh listen live pause play pray quit/quit read/read rest run/ran shout
    sing/sang sit/sat sleep/slept smile speak/spoke stand/stood stay stop/stopped swim/swam talk travel/travelled
    vanish wait walk wander wave whisper work write/wrote
""")


LIVING_ADJECTIVES = (
    "angry brave clever curious friendly hungry lazy nervous old quiet shy tall tired young".split()
)
THING_ADJECTIVES = (
    "ancient big blue cheap dusty empty green huge narrow new old plain red small strange".split()
)
ADVERBS = "again also carefully finally gladly never often quickly quietly rarely still suddenly".split()
OPENERS = "apparently fortunately however meanwhile naturally sometimes somehow today".split()
PREPOSITIONS = "at behind beside beyond by near outside".split()
SUBORDINATORS = "after although because before until when while".split()
MODALS = "can could may might must should will would".split()
NUMERALS = "two three four five six ten twelve".split()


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

_LIVING = PEOPLE + ANIMALS
_VERBS = [
    *((verb, THINGS) for verb in VERBS_ON_THINGS),
    *((verb, _LIVING) for verb in VERBS_ON_PEOPLE),
    *((verb, []) for verb in VERBS_ALONE),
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
            opener = leaf(self._pick(OPENERS), "ADV")
            root.prepend(opener.append(leaf(",", "PUNCT"), "punct"), "advmod")
        elif shape == "placed":
            root.prepend(self._place(), "obl")
        elif shape == "joined":
            # The tenses may differ, so one verb does not give the other away.
            second = self._clause(self._pick(("Past", "Pres")))
            second.prepend(leaf(self._pick(("and", "but")), "CCONJ"), "cc")
            root.append(second.prepend(leaf(",", "PUNCT"), "punct"), "conj")
        elif shape != "plain":
            second = self._clause(tense).prepend(leaf(self._pick(SUBORDINATORS), "SCONJ"), "mark")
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
            subject, person = self._noun_phrase(PEOPLE), "3"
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
                verb.prepend(leaf(self._pick(ADVERBS), "ADV"), "advmod")
        elif self._chance(0.5):
            verb = leaf(lexeme.lemma, "VERB", VerbForm="Inf")
            verb.prepend(leaf(self._pick(MODALS), "AUX", VerbForm="Fin"), "aux")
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
        return self._noun_phrase(PLACES).prepend(leaf(self._pick(PREPOSITIONS), "ADP"), "case")

    def _noun_phrase(self, nouns: Sequence[Lexeme]) -> Node:
        number = self._pick(("Sing", "Plur"))
        lexeme = self._draw((nouns[0], len(nouns), number), nouns)
        noun = Node(
            lexeme.lemma if number == "Sing" else lexeme.inflected, lexeme.lemma, "NOUN", {"Number": number}
        )
        if self._chance(0.2):
            adjectives = LIVING_ADJECTIVES if lexeme in _LIVING else THING_ADJECTIVES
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
            noun.prepend(leaf(self._pick(NUMERALS), "NUM", NumType="Card"), "nummod")
        return noun

    def _chance(self, probability: float) -> bool:
        return self._random() < probability

    def _pick(self, items: Sequence[Item]) -> Item:
        return items[int(self._random() * len(items))]

    def _draw(self, deck: Hashable, items: Sequence[Item]) -> Item:
        """Draw without replacement, refilling the deck when it is empty, so that a small split still has many types."""
        if not self._decks.get(deck):
            self._decks[deck] = sorted(range(len(items)), key=lambda _: self._random())
        return items[self._decks[deck].pop()]


def _finite(lexeme: Lexeme, upos: str, tense: str, person: str, number: str) -> Node:
    if tense == "Past":
        form = lexeme.inflected
    elif (person, number) == ("3", "Sing"):
        form = "does" if lexeme.lemma == "do" else with_s(lexeme.lemma)
    else:
        form = lexeme.lemma
    features = {"Mood": "Ind", "Number": number, "Person": person, "Tense": tense, "VerbForm": "Fin"}
    return Node(form, lexeme.lemma, upos, features)


_SENTENCES = {"train": 400, "dev": 210, "test": 210}


def sample_folder() -> Path:
    """The folder of the sample treebank, written on first use. Its name has a hash of its content."""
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


# ruff: noqa: SIM905 (a list would take a line for each word)

_THINGS = "film hotel food book room trip staff music soup show game class view meal service party".split()
_ADJECTIVES = {
    "positive": """
        good great wonderful excellent lovely amazing superb delightful fantastic perfect brilliant pleasant
        charming splendid terrific outstanding marvelous fabulous nice impressive enjoyable beautiful
        awesome magnificent flawless satisfying exceptional fun stunning refreshing
    """.split(),
    "negative": """
        bad awful terrible horrible dreadful poor boring disappointing lousy miserable nasty mediocre
        pathetic unpleasant disgusting dull useless appalling annoying atrocious dismal tedious worthless
        shoddy painful ugly unbearable bland sloppy frustrating
    """.split(),
}
_REVIEWS = [
    "The {thing} was {adjective}, and I told everyone that it was",
    "Our {thing} was really {adjective}, and we left feeling very",
    "I found the {thing} {adjective}, so overall it was",
    "Their {thing} is always {adjective}, which makes me",
    "Honestly, the {thing} turned out {adjective}. It was so",
]
_PROMPTS = ["The {} was really", "I think this {} is"]


def write_reviews(folder: Path) -> None:
    """Write reviews.csv and prompts.txt."""
    generator = random.Random(0)
    reviews = [
        (review.format(thing=generator.choice(_THINGS), adjective=adjective), label, adjective)
        for label, adjectives in _ADJECTIVES.items()
        for adjective, review in product(adjectives, _REVIEWS)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    import pandas  # noqa: PLC0415 (slow to import)

    pandas.DataFrame(reviews, columns=["text", "label", "adjective"]).to_csv(
        folder / "reviews.csv", index=False
    )
    prompts = (f"{prompt.format(thing)}\n" for prompt, thing in product(_PROMPTS, _THINGS))
    (folder / "prompts.txt").write_text("".join(prompts), encoding="utf-8")
