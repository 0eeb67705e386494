"""How close a probe of Hungarian with a tagger's labels comes to one with gold labels.

python -m benchmarks.tagger_labels FOLDER     # a Hungarian tagger, such as `benchmarks.tagger --out` keeps
"""

import argparse
from functools import partial
from pathlib import Path

import probing
from benchmarks.harness import print_table, treebank
from probing.schema.results import Result

ATTRIBUTES = ["Case", "Number", "Tense", "Definite", "UPOS"]
K = 20
HEADER = [
    *("Attribute", "Values", "Words kept", "Shared", "Shared by gold's 80%"),
    *("NMI, model-labelled", "NMI, gold", "Gold NMI of the tagger's dimensions", "of random ones"),
]


def row(attribute: str, tagger: Path) -> list[object]:
    """Every probe is of the same values: those that the tagger gives often enough."""
    run = partial(
        probing.run,
        treebank("UD_Hungarian"),
        attributes=[attribute],
        layers="last",
        k=K,
        bootstrap=0,
        quiet=True,
    )
    (tagged,) = run(labels_from=tagger).results
    (gold,) = run(values=tagged.values, given_dimensions=tagged.dimensions, rankings=["random"]).results
    # Selection is unstable, so even gold labels do not give all the same dimensions twice.
    (resampled,) = run(values=tagged.values, train_share=0.8, min_types=1).results

    def shared(other: Result) -> int:
        return len(set(gold.dimensions) & set(other.dimensions))

    curves = [tagged.curves, gold.curves, gold.rankings["given"].curves, gold.rankings["random"].curves]
    kept = sum(tagged.tokens.values()) / sum(gold.tokens.values())
    return [
        *(attribute, len(gold.values), f"{kept:.0%}", shared(tagged), shared(resampled)),
        *(f"{each.nmi[-1]:.2f}" for each in curves),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tagger", type=Path, metavar="FOLDER")
    folder = parser.parse_args().tagger
    print_table(HEADER, (row(attribute, folder) for attribute in ATTRIBUTES))
