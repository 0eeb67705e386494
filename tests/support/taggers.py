"""A made-up agglutinative language, and settings small enough to learn it in a second or two."""

import random
from itertools import product

from probing.operations.context import Context
from probing.progress import no_progress
from probing.schema.tagger_jobs import TaggerSettings
from probing.tagger.evaluation import evaluate_tagger
from probing.tagger.tagging import tag_file
from probing.tagger.training import train_tagger

SMALL = {"lstm_width": 24, "character_width": 12, "lstm_layers": 1, "learning_rate": 0.02, "device": "cpu"}
SUFFIXES = {
    "Number": {"Sing": "b", "Dual": "g", "Pauc": "c", "Plur": "k"},
    "Person[psor]": {"0": "h", "1": "m", "2": "d", "3": "j"},
    "Case": {"Nom": "f", "Acc": "t", "Dat": "v", "Ine": "n"},
}
BUNDLES = [dict(zip(SUFFIXES, values, strict=True)) for values in product(*SUFFIXES.values())]
HELD_OUT = BUNDLES[::13]
"""No training word has all three values of one of these, though each two of them occur together."""


def noun(stem, features):
    form = stem + "".join(SUFFIXES[name][features[name]] for name in SUFFIXES)
    return form, "NOUN", "|".join(f"{name}={features[name]}" for name in sorted(features))


def conllu(sentences):
    return "".join(
        "".join(
            f"{n}\t{form}\t_\t{upos}\t_\t{feats}\t_\t_\t_\t_\n"
            for n, (form, upos, feats) in enumerate(words, 1)
        )
        + "\n"
        for words in sentences
    )


def write_treebank(folder, language, sizes):
    """`sizes` gives the sentences of each split. Only test has held-out bundles, one in each sentence."""
    chance = random.Random(language)
    bundles = [bundle for bundle in BUNDLES if bundle not in HELD_OUT]

    def stem():
        return "".join(chance.choice("plrs") + chance.choice("aeiou") for _ in range(2))

    def sentence(split):
        nouns = [noun(stem(), chance.choice(bundles)) for _ in range(chance.randint(1, 3))]
        return [
            *nouns,
            *([noun(stem(), chance.choice(HELD_OUT))] if split == "test" else []),
            (stem() + "z", "VERB", "_"),
        ]

    folder.mkdir(parents=True, exist_ok=True)
    for split, size in sizes.items():
        (folder / f"{language}-ud-{split}.conllu").write_text(conllu(sentence(split) for _ in range(size)))
    return str(folder)


def toy_settings(folder, **changes):
    """Language xs is the source and xt the target."""
    source = write_treebank(folder / "source", "xs", {"train": 160})
    target = write_treebank(folder / "target", "xt", {"train": 40, "dev": 20, "test": 20})
    return TaggerSettings(
        **{"source": source, "target": target, "upsample": 3, "epochs": 9, **SMALL, **changes}
    )


def train(settings, folder, progress=no_progress):
    return train_tagger(settings, folder, Context(settings.device).open, progress)


def evaluate(settings):
    return evaluate_tagger(settings, Context(settings.device).open)


def tag_into(settings, output):
    return tag_file(settings, output, Context(settings.device).open)
