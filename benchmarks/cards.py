"""What cards add to a run.

python -m benchmarks.cards
"""

import tempfile
from collections.abc import Iterator
from functools import partial

import probing
from benchmarks.harness import Row, best_of_rounds, best_time, data_folder, print_rows
from benchmarks.joint import empty_cache
from tests.support.models import PYTHIA


def measure() -> Iterator[Row]:
    nusax = data_folder("labelled", "nusax-english")

    def seconds(cards: bool) -> float:
        with empty_cache(), tempfile.TemporaryDirectory() as folder:
            request = {"model": PYTHIA, "preset": "neurons", "cards": cards, "quiet": True}
            return best_time(lambda: probing.run(nusax, **request).save(folder), 1)

    with empty_cache():
        probing.activations(["Load the model."], layers="last", model=PYTHIA, quiet=True)
    without, with_cards = best_of_rounds(partial(seconds, False), partial(seconds, True), rounds=2)
    yield Row(
        "NusaX on pythia-70m's neurons with cards, from an empty cache to the report",
        "1.5× the same without cards",
        f"{with_cards / without:.2f}× ({with_cards:.1f} s against {without:.1f} s)",
        with_cards <= 1.5 * without,
    )


if __name__ == "__main__":
    print_rows(measure())
