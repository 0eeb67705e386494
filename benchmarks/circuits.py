"""Three known circuits, each from one request: python -m benchmarks.circuits [agreement] [objects] [years]"""

import random
import sys

import pandas

import probing
from benchmarks.harness import Row, data_folder, print_rows
from probing.schema.edits import PatchResult
from tests.support.models import PYTHIA

GPT2 = "openai-community/gpt2"
# Their authors count layers from 0, and dimprobe from 1.
PUBLISHED_HEADS = {
    f"L{layer + 1}.head{head}" for layer, head in [(9, 9), (9, 6), (10, 0), (7, 3), (7, 9), (8, 6), (8, 10)]
}
PUBLISHED_MLPS = tuple(f"L{layer + 1}.mlp." for layer in range(8, 12))

_NAMES = "Mary John Alice Tom Sarah James Anna Paul Laura David Emma Mark Kate Peter Lisa Scott".split()  # noqa: SIM905
_PLACES = ["store", "park", "school", "station", "office", "garden"]
_THINGS = ["drink", "book", "ring", "ball", "snack", "key"]
_FRAMES = [
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "After {} and {} arrived at the {place}, {} handed a {thing} to",
    "While {} and {} waited at the {place}, {} passed a {thing} to",
]


def indirect_objects(count: int = 200, seed: int = 0) -> pandas.DataFrame:
    """After Wang et al. The other prefix has three other names, so it calls for neither answer."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        receiver, giver, *others = generator.sample(_NAMES, 5)
        frame, both = generator.choice(_FRAMES), generator.sample([receiver, giver], 2)
        nouns = {"place": generator.choice(_PLACES), "thing": generator.choice(_THINGS)}
        rows.append((frame.format(*both, giver, **nouns), frame.format(*others, **nouns), receiver, giver))
    return pandas.DataFrame(rows, columns=["prefix", "other_prefix", "answer", "other_answer"])


def later_years() -> pandas.DataFrame:
    """The pairs of Hanna et al. A span that began in the year `label` of a century must end in a later one."""
    pairs = pandas.read_csv(data_folder("pairs/greater-than") / "greater_than_data.csv")
    years, starts = [f"{year:02}" for year in range(100)], pairs.pop("label")
    return pairs.assign(
        answer=[years[start + 1 :] for start in starts], other_answer=[years[: start + 1] for start in starts]
    )


def agreement() -> Row:
    train, test = (data_folder("pairs/agreement") / f"nounpp_{split}.json" for split in ("train", "test"))
    (result,) = probing.patch(train, test_file=test, model=PYTHIA, site="mlp", joint=True, k=10).results
    found, chance = (result.rankings[name].recovery[-1] for name in ("effect", "random"))
    return Row(
        "Agreement across a phrase: 10 of Pythia-70m's neurons",
        "Recovery of 0.85, and under 0.05 at random",
        f"{chance:.3f} at random. {_claim(result)}",
        found >= 0.85 and abs(chance) < 0.05,
    )


def objects() -> Row:
    (result,) = probing.patch(
        indirect_objects(), model=GPT2, unit="head", joint=True, position="last", k=6
    ).results
    found = len(PUBLISHED_HEADS.intersection(result.rankings["effect"].dimension_names))
    return Row(
        "Indirect objects: 6 of GPT-2's heads", "5 are published", f"{found}. {_claim(result)}", found >= 5
    )


def years() -> Row:
    (result,) = probing.patch(
        later_years(), model=GPT2, site="mlp", joint=True, position="last", add_space=False, k=20
    ).results
    found = sum(name.startswith(PUBLISHED_MLPS) for name in result.rankings["effect"].dimension_names)
    work = "Greater-than: 20 of GPT-2's neurons"
    return Row(work, "16 lie in the published MLPs", f"{found}. {_claim(result)}", found >= 16)


def _claim(result: PatchResult) -> str:
    effect = result.rankings["effect"]
    kept = f"{effect.faithfulness[-1]:.2f}" if effect.faithfulness else "none"
    return (
        f"Recovery {effect.recovery[-1]:.3f} (whole site {result.whole.recovery:.2f}), faithfulness {kept}, on "
        f"{result.pairs} pairs: {' '.join(effect.dimension_names)}"
    )


def measure() -> list[Row]:
    return [agreement(), objects(), years()]


if __name__ == "__main__":
    named = [each() for each in (agreement, objects, years) if each.__name__ in sys.argv]
    print_rows(named or measure())
