"""Selection on the CPU against the plain sweep, and static vectors against their number of forms."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import Row, best_of_rounds, best_time, print_rows
from benchmarks.plain_sweep import plain_fit, plain_sweep
from benchmarks.problems import as_arrays, random_problem, real_problems, unmeasured
from probing import select_dimensions
from probing.probe.examples import Splits
from probing.probe.gaussian.model import GaussianModel, choose
from probing.probe.selection import select
from probing.schema.probe_request import ProbeOptions

K = 50
PAPER = ProbeOptions(k=K, estimator="map", device="cpu")


def measure() -> list[Row]:
    return [
        _sweep_row("Afrikaans", "Number", target=4),
        _sweep_row("Hungarian", "Number", target=15),
        _sweep_row("Turkish", "Case", target=15),
        _whole_row(),
        _static_row(),
    ]


def _against(plain: Callable[[], None], ours: Callable[[], None]) -> list[float]:
    return best_of_rounds(partial(best_time, plain, 1), partial(best_time, ours, 2))


def _ratio_row(work: str, target: int, plain: float, ours: float, same: bool) -> Row:
    measured = (
        f"{plain / ours:.1f}× ({plain:.2f} s against {ours:.3f} s), {'same' if same else 'OTHER'} dimensions"
    )
    return Row(work, f"{target}× the plain sweep", measured, same and plain / ours >= target)


def _sweep_row(language: str, attribute: str, target: int) -> Row:
    splits = real_problems(f"UD_{language}")[attribute]
    model = GaussianModel(splits.train, splits.dev, splits.target.values, PAPER)
    fitted, dev = plain_fit(*as_arrays(splits.train)), as_arrays(splits.dev)
    found = set()

    def ours() -> None:
        found.add(tuple(choose(model.gaussians, model.dev, splits.train.candidates(), K, PAPER)))

    seconds = _against(lambda: found.add(tuple(plain_sweep(*fitted, *dev, K))), ours)
    work = f"Selection, {language} {attribute} ({len(splits.target.values)} values, {len(splits.dev):,} dev tokens)"
    return _ratio_row(work, target, *seconds, same=len(found) == 1)


def _whole_row() -> Row:
    splits = random_problem(6, (12_000, 8_000, 4_000), 768)
    train, dev, test = map(as_arrays, (splits.train, splits.dev, splits.test))
    found = set()

    def ours() -> None:
        with warnings.catch_warnings(action="ignore"):
            found.add(
                tuple(select_dimensions(train, dev, test, k=K, estimator="map", device="cpu").dimensions)
            )

    seconds = _against(lambda: found.add(tuple(plain_sweep(*plain_fit(*train), *dev, K))), ours)
    work = "`select_dimensions` whole: 6 values; 12,000, 8,000 and 4,000 tokens (the baseline with its fit)"
    return _ratio_row(work, 10, *seconds, same=len(found) == 1)


def _static_row() -> Row:
    def seconds(forms: int, repeats: int) -> float:
        splits = random_problem(6, (8 * forms // 10, forms // 10, forms // 10), 300)
        parts = (splits.train, splits.dev, splits.test)
        tokens = Splits(
            splits.target, *(part.take(np.arange(len(part) * repeats) % len(part)) for part in parts)
        )
        return best_time(lambda: select(unmeasured(tokens), PAPER))

    base = seconds(40_000, 1)
    more_tokens, more_forms = seconds(40_000, 10) / base, seconds(400_000, 1) / base
    measured = f"10× the tokens: {more_tokens:.1f}× the time; 10× the forms: {more_forms:.1f}×"
    return Row("Static vectors, 40,000 forms", "Time follows forms, not tokens", measured, more_tokens < 2)


if __name__ == "__main__":
    print_rows(measure())
