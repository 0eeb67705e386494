"""The label schemas, UD and UniMorph: how the annotation of each word becomes attributes and values.

The mapping from UD's features to UniMorph's tags is that of McCarthy et al. (2018), with the changes in the paper's
Appendix C. Its rules for single languages apply in order.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import count
from typing import Literal, Protocol
from urllib.parse import unquote

import numpy as np
from conllu.parser import parse_dict_value
from numpy.typing import NDArray

from probing.data.conllu import NO_VALUE, ConlluSentence, Part, Words, block_of
from probing.data.languages import find_language
from probing.errors import DimprobeError


@dataclass(frozen=True)
class Word:
    upos: str
    verb_form: str | None
    ending: str


WordTest = Callable[[Word], bool]


def anything(word: Word) -> bool:
    return True


def verb(word: Word) -> bool:
    return word.upos in ("VERB", "AUX")


def noun(word: Word) -> bool:
    return word.upos == "NOUN"


def proper_noun(word: Word) -> bool:
    return word.upos == "PROPN"


def adjective(word: Word) -> bool:
    return word.upos == "ADJ"


def participle(word: Word) -> bool:
    return word.verb_form == "Part"


def gerund(word: Word) -> bool:
    return word.verb_form in ("Ger", "Vnoun")


def converb(word: Word) -> bool:
    return word.verb_form == "Conv"


def both(*tests: WordTest) -> WordTest:
    return lambda word: all(test(word) for test in tests)


def either(*tests: WordTest) -> WordTest:
    return lambda word: any(test(word) for test in tests)


def no(*tests: WordTest) -> WordTest:
    return lambda word: not any(test(word) for test in tests)


def ends_in(*endings: str) -> WordTest:
    return lambda word: word.ending.endswith(endings)


@dataclass(frozen=True)
class Rule:
    """A convention of some languages.

    Each field lists names: a tag (`PST`), or an attribute (`Gender`) for all its tags.
    """

    languages: str
    applies_to: WordTest = anything
    has: str = ""
    lacks: str = ""
    only: str | None = None
    """The word must have exactly these tags."""
    drop: str = ""
    add: str = ""

    def apply(self, word: Word, tags: set[str]) -> set[str]:
        if not self.applies_to(word) or (self.only is not None and tags != set(self.only.split())):
            return tags
        present = tags | {attribute_of(tag) for tag in tags}
        if not present.issuperset(self.has.split()) or present.intersection(self.lacks.split()):
            return tags
        dropped = self.drop.split()
        kept = {tag for tag in tags if tag not in dropped and attribute_of(tag) not in dropped}
        return kept.union(self.add.split())


_ROMANCE = "ca es fr it pt"
_other_verb = both(verb, no(participle))

_RULES = (
    Rule(f"en {_ROMANCE}", both(verb, gerund), only="", add="PRS"),
    Rule("de en es hu sv", drop="FIN"),
    Rule("bg ca cs da fr it la lv pl pt ro uk", verb, drop="FIN"),
    Rule("de he ur", drop="Gender"),
    Rule("cs la lv pl ro sl sv uk", noun, drop="Gender"),
    Rule("cs pl uk", noun, drop="Animacy"),
    Rule("sl", noun, drop="ANIM"),
    Rule("hu", drop="ACT"),
    Rule("cs la lv pl", verb, drop="ACT"),
    Rule("he", _other_verb, drop="ACT"),
    # The simple past is perfective and the imperfect is past. Neither rule may feed the other.
    Rule(_ROMANCE, no(participle), has="PST", add="PFV"),
    Rule("ca es", no(participle), has="IPFV SBJV", lacks="PST", drop="IPFV", add="PST"),
    Rule(_ROMANCE, no(participle), has="IPFV", add="PST"),
    Rule("ca fr it", no(participle), has="COND", drop="PRS"),
    Rule("ca es fr", no(participle), has="IMP", add="POS"),
    Rule("ca fr", no(participle), has="IMP", drop="PRS"),
    Rule("fr it", participle, drop="Gender Number"),
    # One language at a time, after all of the above.
    Rule("bg", verb, drop="ACT Aspect"),
    Rule("bg", participle, lacks="PASS", add="ACT"),
    Rule("bg", participle, has="PRS", drop="IPFV"),
    Rule("bg", participle, has="PFV", drop="PFV", add="PST"),
    Rule("bg", has="RL", drop="RL", add="SPRL"),
    Rule("cs", either(verb, noun, adjective), drop="POS"),
    Rule("de", both(verb, participle), only="", add="PST"),
    Rule("en", drop="IND"),
    Rule("en", both(verb, no(participle, gerund, converb)), only="PRS", drop="PRS", add="NFIN"),
    Rule("en", verb, drop="PASS"),
    Rule("fi", verb, has="FIN", drop="FIN", add="POS"),
    Rule("fi", both(verb, participle), only="NOM SG ACT", drop="NOM SG", add="PST"),
    Rule("fi", both(verb, participle), only="NOM SG PASS", drop="NOM SG", add="PST"),
    Rule("fi", verb, only="ACT NFIN SG", drop="ACT SG"),
    Rule("he", _other_verb, drop="POS"),
    Rule("he", noun, only="SG", add="INDF"),
    Rule("he", noun, only="PL", add="INDF"),
    Rule("hu", has="NFIN", drop="PRS"),
    Rule("lv", verb, drop="FH Polarity REFL"),
    Rule("lv", verb, only="COND", add="PRS"),
    Rule("pl", adjective, drop="HUM INAN"),
    Rule("pl", adjective, has="PL", drop="Gender"),
    Rule("pl", verb, drop="IND IPFV"),
    Rule("pl", verb, only="PFV NFIN", drop="PFV"),
    Rule("pt", either(verb, participle), drop="PASS"),
    Rule("pt", participle, lacks="PRS", add="PST"),
    Rule("pt", both(participle, ends_in("do", "to")), only="PST", add="MASC SG"),
    Rule("pt", both(_other_verb, ends_in("ram")), only="3 IND PL", add="PST PFV"),
    Rule("pt", _other_verb, has="PST+PRF", drop="PST+PRF", add="PST PRF"),
    Rule("ro", verb, has="PST IND", add="PFV"),
    Rule("sv", adjective, drop="NOM"),
    Rule("sv", both(adjective, participle), drop="Tense"),
    Rule("sv", adjective, only="PL", add="INDF"),
    Rule("sv", adjective, only="DEF SG", drop="SG"),
    Rule("sv", verb, only="IND PRS", add="ACT"),
    Rule("sv", verb, only="ACT IMP", drop="ACT"),
    Rule("tr", noun, drop="3"),
    Rule("uk", verb, drop="IND Aspect"),
    Rule("ur", proper_noun, drop="3"),
    Rule("ur", noun, has="Number", drop="3"),
)

LANGUAGES_WITH_ENDINGS = frozenset({"pt"})
"""The languages that have a rule that looks at a word's ending."""


def rules_for(language: str | None) -> list[Rule]:
    return [rule for rule in _RULES if language in rule.languages.split()]


PART_OF_SPEECH = "POS"

_TAGS = {
    PART_OF_SPEECH: "N PROPN ADJ PRO CLF ART DET V ADV AUX ADP COMP CONJ NUM PART INTJ",
    "Aktionsart": "STAT DYN TEL ATEL PCT DUR ACH ACCMP SEMEL ACTY",
    "Animacy": "ANIM INAN HUM NHUM",
    "Aspect": "IPFV PFV PRF PROG PROSP ITER HAB",
    "Case": "NOM ACC ERG ABS NOMS DAT BEN PRP GEN REL PRT INS COM VOC COMPV EQTV PRIV PROPR AVR FRML TRANS "
    "BYWAY INTER AT POST IN CIRC ANTE APUD ON ONHR ONVR SUB REM PROXM ESS ALL ABL APPRX TERM",
    "Comparison": "CMPR SPRL AB RL EQT",
    "Definiteness": "DEF INDF SPEC NSPEC",
    "Deixis": "PROX MED REMT REF1 REF2 NOREF PHOR VIS NVIS ABV EVEN BEL",
    "Evidentiality": "FH DRCT SEN VISU NVSEN AUD NFH QUOT RPRT HRSY INFER ASSUM",
    "Finiteness": "FIN NFIN",
    "Gender": "MASC FEM NEUT",
    "Interrogativity": "DECL INT",
    "Mood": "IND SBJV REAL IRR AUPRP AUNPRP IMP COND PURP INTEN POT LKLY ADM OBLIG DEB PERM DED SIM OPT",
    "Number": "SG PL GRPL DU TRI PAUC GPAUC INVN",
    "Person": "0 1 2 3 4",
    "Polarity": "POS NEG",
    "Politeness": "INFM FORM ELEV HUMB POL AVOID LOW HIGH STELEV STSUPR LIT FOREG COL",
    "Possession": "ALN NALN",
    "Tense": "PRS PST FUT IMMED HOD 1DAY RCT RMT",
    "Valency": "IMPRS INTR TR DITR REFL RECP CAUS APPL",
    "Voice": "ACT MID PASS ANTIP DIR INV AGFOC PFOC LFOC BFOC ACFOC IFOC CFOC",
}
_ATTRIBUTE_OF = {tag: attribute for attribute, tags in _TAGS.items() for tag in tags.split()}
_ATTRIBUTE_OF["PST+PRF"] = "Tense"  # the pluperfect
_VERB_FORMS = frozenset({"V.PTCP", "V.MSDR", "V.CVB"})
_ALTERNATIVES = re.compile(r"[{/,]")

_FROM_UD = {
    "Number": "Sing:SG Plur:PL Dual:DU Tri:TRI Pauc:PAUC Grpl:GRPL Inv:INVN",
    "Person": "0:0 1:1 2:2 3:3 4:4",
    "Gender": "Masc:MASC Fem:FEM Neut:NEUT Com:FEM+MASC",
    "Animacy": "Anim:ANIM Inan:INAN Hum:HUM Nhum:NHUM",
    "Case": "Nom:NOM Acc:ACC Abs:ABS Erg:ERG Dat:DAT Gen:GEN Voc:VOC Com:COM Ben:BEN Ins:INS Loc:ESS Par:PRT "
    "Ess:FRML Tra:TRANS Abe:PRIV Cmp:COMPV Equ:EQTV Ine:ESS+IN Ill:ALL+IN Add:ALL+IN Ela:ABL+IN Ade:AT+ESS "
    "All:ALL+AT Abl:ABL+AT Sup:ESS+ON Sub:ALL+ON",
    "Definite": "Def:DEF Ind:INDF Spec:SPEC Cons:PSSD",
    "Degree": "Cmp:CMPR Sup:RL Abs:AB Equ:EQT",
    "Tense": "Pres:PRS Past:PST Fut:FUT Pqp:PST+PRF",
    "Aspect": "Imp:IPFV Perf:PFV Prog:PROG Prosp:PROSP Hab:HAB Iter:ITER",
    "Mood": "Ind:IND Sub:SBJV Imp:IMP Jus:IMP Cnd:COND Pot:POT Prp:PURP Opt:OPT Adm:ADM Qot:QUOT",
    "Evident": "Fh:FH Nfh:NFH",
    "VerbForm": "Fin:FIN Inf:NFIN",
    "Voice": "Act:ACT Pass:PASS Mid:MID Antip:ANTIP Dir:DIR Inv:INV Rcp:RECP Cau:CAUS",
    "Reflex": "Yes:REFL",
    "Polarity": "Pos:POS Neg:NEG",
    "Polite": "Form:FORM Infm:INFM Elev:ELEV Humb:HUMB",
}
_TAG_OF = {
    (feature, value): tag
    for feature, pairs in _FROM_UD.items()
    for value, tag in (pair.split(":") for pair in pairs.split())
}
_RENAMED_POS = {"NOUN": "N", "VERB": "V", "AUX": "V", "PRON": "PRO", "CCONJ": "CONJ", "SCONJ": "CONJ"}
_POSSESSOR_NUMBER = {"Sing": "S", "Plur": "P", "Dual": "D"}


def part_of_speech(upos: str) -> str | None:
    return None if upos in ("PUNCT", "SYM", "X", "_") else _RENAMED_POS.get(upos, upos)


def tags_from_ud(features: Mapping[str, str]) -> set[str]:
    """The tags of a word in any language, part of speech aside."""
    tags = set(filter(None, map(_TAG_OF.get, features.items())))
    if features.get("Tense") == "Imp" and "Aspect" not in features:
        tags.add("IPFV")
    person, number = features.get("Person[psor]", ""), features.get("Number[psor]", "")
    if "None" in (person, number):
        tags.add("PSSD")
    elif possessor := (person if person.isdigit() else "") + _POSSESSOR_NUMBER.get(number, ""):
        tags.add(f"PSS{possessor}")
    return tags


def split_tags(feats: str) -> list[str]:
    """The tags of a converted file's `N;PL;MASC`, less verb forms and alternatives, which label nothing."""
    return [
        _in_order(tag)
        for tag in feats.upper().split(";")
        if tag not in ("", "_", *_VERB_FORMS) and not _ALTERNATIVES.search(tag)
    ]


def _in_order(tag: str) -> str:
    conjunction = "+".join(sorted(tag.split("+")))
    return "PST+PRF" if conjunction == "PRF+PST" else conjunction


@lru_cache(maxsize=1 << 12)
def attribute_of(tag: str) -> str | None:
    if tag in _ATTRIBUTE_OF:
        return _ATTRIBUTE_OF[tag]
    if tag.startswith("PSS"):
        return "Possession"
    attributes = {_ATTRIBUTE_OF.get(conjunct) for conjunct in tag.split("+")}
    return attributes.pop() if len(attributes) == 1 else None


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

    on_request: tuple[str, ...] = (PART_OF_SPEECH,)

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
            tags = split_tags(part.feats) if is_converted(part.feats) else self._convert(part)
            labels = agreed([(name, tag) for tag in tags if (name := attribute_of(tag))])
            if pos := part_of_speech(part.upos):
                labels.setdefault(PART_OF_SPEECH, pos)
            self._known[key] = labels
        return self._known[key]

    def _convert(self, part: Part) -> set[str]:
        features = single_features(part.feats)
        word = Word(part.upos, features.get("VerbForm"), part.ending)
        tags = before = tags_from_ud(features)
        for rule in self._rules:
            tags = rule.apply(word, tags)
        self.removed.update(filter(None, map(attribute_of, before - tags)))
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
    """The attributes that have exactly one value among the pairs, with that value."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for name in {name for name, value in pairs if values[name] != value}:
            del values[name]
    return values


@dataclass(frozen=True)
class Labeller:
    """Which labels words get."""

    schema: Literal["ud", "unimorph"] = "ud"
    language: str | None = None
    named: Sequence[str] = ()
    """Attributes asked for by name. Some are labelled only then."""
    pos: Sequence[str] = ()
    """Words of any other part of speech are left out."""


@dataclass(frozen=True)
class Labelling:
    distinct: list[Labels]
    codes: Sequence[int]  # (words,) an index into `distinct`
    other_pos: NDArray[np.bool_]  # (words,) those that the part-of-speech filter leaves out
    on_request: tuple[str, ...]
    removed: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @cached_property
    def labels(self) -> list[Labels]:
        return list(map(self.distinct.__getitem__, self.codes))

    def attributes(self) -> set[str]:
        return set().union(*self.distinct)


def words_for(labeller: Labeller) -> Words:
    """An empty collection that will keep what this labeller needs."""
    return Words(
        with_deprels="deprel" in map(str.casefold, labeller.named),
        with_endings=labeller.language in LANGUAGES_WITH_ENDINGS,
    )


def label_sentences(name: str, sentences: Iterable[ConlluSentence], labeller: Labeller) -> Labelling:
    """Label sentences whose columns were rewritten in memory, as if they had been read from a file."""
    words = words_for(labeller)
    words.add_block(block_of(name, [sentence.rows for sentence in sentences]))
    return label_words(words, labeller)


def label_words(words: Words, labeller: Labeller) -> Labelling:
    annotations = words.annotations()
    feats = {part.feats for parts in annotations for part in parts} - {NO_VALUE}
    if any(map(is_converted, feats)):
        labelling = _apply(UnimorphSchema(labeller.language), words, annotations, labeller)
        return replace(labelling, notes=_converted_notes(words, annotations))
    if labeller.schema == "ud":
        return _with_misc(_apply(UdSchema(), words, annotations, labeller), words, labeller)
    schema = UnimorphSchema(labeller.language)
    labelling = _apply(schema, words, annotations, labeller)
    removed = _removed(schema, words, feats, labelling.attributes())
    return replace(labelling, removed=removed, notes=_language_notes(labeller.language))


def _apply(schema: Schema, words: Words, annotations: list[list[Part]], labeller: Labeller) -> Labelling:
    chosen = _parts_with_pos(annotations, labeller.pos) if labeller.pos else annotations
    # Of a multiword token, only the parts that pass the filter give labels.
    by_code = [schema.label(kept or parts) for kept, parts in zip(chosen, annotations, strict=True)]
    filtered = np.array([not kept for kept in chosen])
    return Labelling(by_code, words.codes, filtered[np.asarray(words.codes)], schema.on_request)


def _parts_with_pos(annotations: list[list[Part]], wanted: Sequence[str]) -> list[list[Part]]:
    """The parts of each word that have a wanted part of speech, under its UD name or its UniMorph one."""
    names = {part: _pos_names(part) for parts in annotations for part in parts}
    known = set().union(*names.values())
    for name in wanted:
        if name.upper() not in known:
            listed = sorted({part.upos for part in names} - {NO_VALUE} or known)
            remedy = f"Choose from {', '.join(listed)}" if listed else "It marks none, so leave out --pos"
            raise DimprobeError(
                f"No word of the dataset has the part of speech {name}. {remedy}.", field="pos"
            )
    upper = {name.upper() for name in wanted}
    return [[part for part in parts if names[part] & upper] for parts in annotations]


def _pos_names(part: Part) -> set[str]:
    if part.upos != NO_VALUE:
        return {part.upos.upper(), part_of_speech(part.upos) or part.upos.upper()}
    tags = split_tags(part.feats) if is_converted(part.feats) else []
    return {tag for tag in tags if attribute_of(tag) == PART_OF_SPEECH}


def _with_misc(labelling: Labelling, words: Words, labeller: Labeller) -> Labelling:
    """Only named keys and a file's own columns are labelled: a key such as Translit has a value for each form."""
    own = words.own_columns
    pairs = {
        text: [(key, unquote(value) if key in own else value) for key, value in _misc_pairs(text)]
        for text in words.distinct_misc
    }
    taken = {name.casefold() for name in (*labelling.attributes(), *labelling.on_request)}
    keys = sorted({key for found in pairs.values() for key, _ in found})
    name_of = {key: f"MISC.{key}" if key.casefold() in taken else key for key in keys}
    labelling = replace(
        labelling, on_request=(*labelling.on_request, *(name_of[key] for key in keys if key not in own))
    )
    asked = {name.casefold() for name in labeller.named}
    named = {key: name for key, name in name_of.items() if name.casefold() in asked or key in own}
    if not named:
        return labelling
    extra = {
        text: tuple(agreed([(named[key], value) for key, value in found if key in named]).items())
        for text, found in pairs.items()
    }
    code_of: defaultdict[tuple[int, tuple[tuple[str, str], ...]], int] = defaultdict(count().__next__)
    codes = [code_of[code, extra[text]] for code, text in zip(labelling.codes, words.misc, strict=True)]
    distinct: list[Labels] = [{**labelling.distinct[code], **dict(more)} for code, more in code_of]
    return replace(labelling, distinct=distinct, codes=codes)


def _misc_pairs(text: str) -> list[tuple[str, str]]:
    """MISC is free text: a value may hold `=` or a comma, and an item need not be a pair."""
    items = (item.partition("=") for item in text.split("|"))
    return [(key, value) for key, _, value in items if key and value]


def _removed(schema: UnimorphSchema, words: Words, feats: set[str], in_unimorph: set[str]) -> dict[str, str]:
    in_ud = set(UdSchema.on_request).union(*map(single_features, feats))
    in_ud.update(key for text in words.distinct_misc for key, _ in _misc_pairs(text))
    reasons = dict.fromkeys(sorted(in_ud - in_unimorph), "the unimorph schema has no attribute of that name")
    convention = "the unimorph schema's conventions for this language remove it from some or all words"
    return reasons | dict.fromkeys(sorted(schema.removed), convention)


def _language_notes(language: str | None) -> tuple[str, ...]:
    if language is None:
        return (
            "The file names do not show the language, so none of the unimorph schema's language conventions "
            "were applied. Give --language.",
        )
    if not find_language(language):
        return (f"{language} is not one of the paper's languages, so no language conventions were applied.",)
    return ()


def _converted_notes(words: Words, annotations: list[list[Part]]) -> tuple[str, ...]:
    unknown: Counter[str] = Counter()
    for code, size in Counter(words.codes).items():
        tags = {
            tag for part in annotations[code] if is_converted(part.feats) for tag in split_tags(part.feats)
        }
        unknown.update({tag: size for tag in sorted(tags) if not attribute_of(tag)})
    notes = ["FEATS holds UniMorph tags, which were used as they are."]
    if unknown:
        listed = ", ".join(f"{tag} ({size:,})" for tag, size in unknown.most_common(10))
        notes.append(
            f"{len(unknown)} tags belong to no known attribute and label nothing. By words: {listed}."
        )
    return tuple(notes)
