"""The UniMorph schema: which attribute each tag belongs to, and the tags that UD's features give.

The correspondence is that of McCarthy et al. (2018), with the changes in the paper's Appendix C.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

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
