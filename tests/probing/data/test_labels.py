import pytest

from probing.data.conllu import Part, read_sentences
from probing.data.labels import Labeller, UnimorphSchema, label_sentences
from probing.errors import DimprobeError
from tests.support.treebanks import conllu, load, row, span, write

MULTIWORD = conllu(
    [
        span("1-2", "dámelo", misc="SpaceAfter=No"),
        row(1, "me", "Case=Dat|Number=Sing|Person=1", upos="PRON", head=2),
        row(2, "da", "Mood=Imp|Number=Sing|Person=2", upos="VERB", lemma="dar"),
        row(3, "casa", "Gender=Fem,Masc|Number[psor]=Plur", deprel="obj", misc="Gloss=a=b,c|Case=Odd|free"),
    ]
)


def test_ud_drops_what_the_parts_dispute_and_unimorph_what_two_parts_carry(tmp_path):
    path = write(tmp_path, MULTIWORD)
    dataset = load(path)
    assert (dataset.spans.forms, dataset.lemmas) == (["dámelo", "casa"], ["dar", "casa"])
    assert dataset.labels == [
        {"Case": "Dat", "Mood": "Imp", "Number": "Sing"},
        {"Number[psor]": "Plur", "UPOS": "NOUN"},
    ]
    assert load(path, schema="unimorph").labels == [
        {"Case": "DAT", "Mood": "IMP"},
        {"Possession": "PSSP", "POS": "N"},
    ]


def test_deprel_and_misc_keys_are_labelled_when_named(tmp_path):
    dataset = load(write(tmp_path, MULTIWORD), attributes=["deprel", "GLOSS", "spaceafter", "misc.case"])
    assert dataset.on_request == ("UPOS", "DEPREL", "MISC.Case", "Gloss", "SpaceAfter")
    assert dataset.labels[0]["SpaceAfter"] == "No"
    assert dataset.labels[1].items() >= {"DEPREL": "obj", "Gloss": "a=b,c", "MISC.Case": "Odd"}.items()
    assert "Case" not in dataset.labels[1]


@pytest.mark.parametrize(("schema", "pos", "person"), [("ud", "verb", "2"), ("unimorph", "PRO", "1")])
def test_the_filter_keeps_only_the_matching_parts_labels(tmp_path, schema, pos, person):
    dataset = load(write(tmp_path, MULTIWORD), schema=schema, pos=[pos])
    assert dataset.spans.forms == ["dámelo", "casa"]
    assert dataset.split.tolist() == [0, -1]
    assert dataset.skipped == {"another part of speech": 1}
    assert dataset.labels[0]["Person"] == person


def test_an_unknown_part_of_speech_lists_the_known_ones(tmp_path):
    with pytest.raises(DimprobeError, match=r"NUON\. Choose from NOUN, PRON, VERB") as caught:
        load(write(tmp_path, MULTIWORD), pos=["NUON"])
    assert caught.value.field == "pos"


def test_a_tsv_has_no_parts_of_speech_whatever_its_labels(tmp_path):
    with pytest.raises(DimprobeError, match="marks no parts of speech"):
        load(write(tmp_path, "dogs\tN\nbark\tV\n", "words.tsv"), pos=["N"])


@pytest.mark.parametrize("schema", ["ud", "unimorph"])
def test_converted_files(tmp_path, schema):
    tags = ["N;PL;MASC", "V;V.PTCP;PST+PRF;{MASC/FEM}", "N;IN+ESS;MASC+FEM;PSS3S;LGSPEC1", "ADJ;SG;PL", "_"]
    path = write(
        tmp_path, conllu([row(n, "w", feats, upos="_") for n, feats in enumerate(tags, 1)]), "de-um-x.conllu"
    )
    dataset = load(path, schema=schema)
    assert dataset.labels == [
        {"POS": "N", "Number": "PL", "Gender": "MASC"},
        {"POS": "V", "Tense": "PST+PRF"},
        {"POS": "N", "Case": "ESS+IN", "Gender": "FEM+MASC", "Possession": "PSS3S"},
        {"POS": "ADJ"},
        {},
    ]
    assert "LGSPEC1 (1)" in dataset.notes[1]
    assert load(path, schema=schema, pos=["N"]).split.tolist() == [0, -1, 0, -1, -1]


def test_a_stray_tag_among_ud_features_is_refused_with_its_line(tmp_path):
    path = write(tmp_path, conllu([row(1, "a", "Case=Nom")], [row(1, "b"), row(2, "c", "Plur")]))
    with pytest.raises(DimprobeError, match="line 4: FEATS 'Plur'"):
        load(path)


@pytest.mark.parametrize(
    ("name", "language", "code"),
    [
        ("de-ud-train.conllu", None, "de"),
        ("de_gsd-ud-train.conllu", None, "de"),
        ("UD_German-GSD/train.conllu", None, "de"),
        ("ru-ud-train.conllu", "German", "de"),
        ("words.conllu", "deu", "de"),
        ("vi_vtb-ud-train.conllu", None, "vi"),
        ("words.conllu", None, None),
    ],
)
def test_the_language_comes_from_the_option_or_the_names(tmp_path, name, language, code):
    path = write(tmp_path, conllu([row(1, "Hund", "Gender=Masc")]), name)
    dataset = load(path, schema="unimorph", language=language)
    assert dataset.language == code
    assert ("Gender" not in dataset.labels[0]) == (code == "de")
    assert any("conventions" in note for note in dataset.notes) == (code != "de")


@pytest.mark.parametrize(
    ("language", "upos", "feats", "tags"),
    [
        (None, "VERB", "Tense=Imp", "IPFV"),
        (None, "VERB", "Aspect=Perf|Tense=Imp", "PFV"),
        (None, "VERB", "Mood=Qot|Tense=Pqp|Voice=Cau", "QUOT PST+PRF CAUS"),
        (None, "NOUN", "Case=Ill|Definite=Cons|Gender=Com", "ALL+IN PSSD FEM+MASC"),
        (None, "NOUN", "Number[psor]=Dual|Person[psor]=3", "PSS3D"),
        (None, "NOUN", "Number[psor]=None|Person[psor]=3", "PSSD"),
        (None, "NOUN", "Case=Tem|Number=Coll|Typo=Yes", ""),
        ("bg", "VERB", "Aspect=Perf|Tense=Past|VerbForm=Part|Voice=Act", "PST ACT"),
        ("bg", "ADJ", "Aspect=Perf|Degree=Sup|VerbForm=Part|Voice=Pass", "PST SPRL PASS"),
        ("bg", "ADJ", "Aspect=Imp|Tense=Pres|VerbForm=Part", "PRS ACT"),
        ("ca", "VERB", "Mood=Imp|Tense=Pres|VerbForm=Fin", "IMP POS"),
        ("cs", "NOUN", "Animacy=Anim|Case=Nom|Gender=Masc|Polarity=Pos", "NOM"),
        ("cs", "VERB", "Gender=Masc|Polarity=Neg|VerbForm=Fin|Voice=Act", "MASC NEG"),
        ("de", "VERB", "VerbForm=Part", "PST"),
        ("en", "VERB", "VerbForm=Ger", "PRS"),
        ("en", "VERB", "Mood=Ind|Tense=Pres|VerbForm=Fin", "NFIN"),
        ("es", "VERB", "Mood=Ind|Tense=Past", "IND PST PFV"),
        ("es", "VERB", "Mood=Sub|Tense=Imp", "SBJV PST"),
        ("fi", "VERB", "Case=Nom|Number=Sing|VerbForm=Part|Voice=Pass", "PASS PST"),
        ("fi", "VERB", "Number=Sing|VerbForm=Inf|Voice=Act", "NFIN"),
        ("fi", "AUX", "VerbForm=Fin", "POS"),
        ("fr", "VERB", "Mood=Sub|Tense=Imp", "SBJV PST IPFV"),
        ("fr", "VERB", "Gender=Fem|Number=Sing|Tense=Past|VerbForm=Part", "PST"),
        ("he", "NOUN", "Gender=Masc|Number=Plur", "PL INDF"),
        ("he", "VERB", "Polarity=Pos|VerbForm=Part|Voice=Act", "POS ACT"),
        ("hu", "VERB", "Tense=Pres|VerbForm=Inf|Voice=Act", "NFIN"),
        ("it", "VERB", "Mood=Cnd|Tense=Pres", "COND"),
        ("lv", "VERB", "Evident=Fh|Mood=Cnd|Polarity=Neg|Reflex=Yes", "COND PRS"),
        ("pl", "ADJ", "Animacy=Hum|Gender=Masc|Number=Plur", "PL"),
        ("pl", "VERB", "Aspect=Perf|VerbForm=Inf", "NFIN"),
        ("pt", "VERB", "Mood=Ind|Tense=Pqp", "IND PST PRF"),
        ("ro", "VERB", "Mood=Ind|Tense=Past|VerbForm=Fin", "IND PST PFV"),
        ("sl", "NOUN", "Animacy=Inan|Gender=Masc", "INAN"),
        ("sv", "ADJ", "Case=Nom|Number=Plur|Tense=Past|VerbForm=Part", "PL INDF"),
        ("sv", "VERB", "Mood=Ind|Tense=Pres|VerbForm=Fin", "IND PRS ACT"),
        ("tr", "NOUN", "Number=Sing|Person=3", "SG"),
        ("uk", "VERB", "Aspect=Imp|Mood=Ind|Tense=Pres", "PRS"),
        ("ur", "NOUN", "Gender=Masc|Person=3", "3"),
    ],
)
def test_unimorph_conversion(language, upos, feats, tags):
    labels = UnimorphSchema(language).label([Part(upos, feats, "_", "")])
    assert {tag for attribute, tag in labels.items() if attribute != "POS"} == set(tags.split())


def test_portuguese_conventions_look_at_the_form(tmp_path):
    words = [
        ("falado", "VerbForm=Part"),
        ("falada", "VerbForm=Part"),
        ("falaram", "Mood=Ind|Number=Plur|Person=3"),
        ("falam", "Mood=Ind|Number=Plur|Person=3"),
    ]
    path = write(tmp_path, conllu([row(n, *word, upos="VERB") for n, word in enumerate(words, 1)]))
    labels = load(path, schema="unimorph", language="pt").labels
    assert [(word.get("Tense"), word.get("Gender")) for word in labels] == [
        ("PST", "MASC"),
        ("PST", None),
        ("PST", None),
        (None, None),
    ]


def test_sentences_in_memory_are_labelled_like_their_file(tmp_path):
    path = write(tmp_path, MULTIWORD * 2)
    assert label_sentences("x", read_sentences(path), Labeller()).labels == load(path).labels
