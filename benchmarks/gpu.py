"""Selection at the size of Czech Case, embedding, and the work on neurons, on a CUDA GPU. Needs no download."""

import math
import sys
from collections.abc import Callable

import torch

from benchmarks import neurons_on_a_device
from benchmarks.embedding import measure_cuda
from benchmarks.harness import Row, best_time, print_rows
from benchmarks.plain_sweep import plain_fit, plain_sweep
from benchmarks.problems import CZECH_CASE, as_arrays, random_problem, unmeasured
from probing.probe.examples import Splits
from probing.probe.gaussian import triton_kernel
from probing.probe.gaussian.kernel import Residuals, Step
from probing.probe.selection import select
from probing.schema.probe_request import ProbeOptions

_LAUNCHES = 20


def measure() -> list[Row]:
    splits = random_problem(6, CZECH_CASE, 768)
    kernel = _bandwidth_row(6, len(splits.dev), 768)
    return [kernel, *_czech_rows(splits), *measure_cuda(), *neurons_on_a_device.measure("cuda")]


def _seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The first run compiles, so it is left out."""
    work()
    torch.cuda.synchronize()
    return best_time(lambda: (work(), torch.cuda.synchronize()), repeats)


def _bandwidth_row(values: int, tokens: int, width: int) -> Row:
    with torch.device("cuda"):
        residuals = torch.randn(values, tokens, width)
        per_token, per_candidate = torch.randn(2, values, tokens), torch.rand(3, values, width)
        step = Step(
            whitened=0.01 * per_token[0, :, None].double(),
            loadings=per_candidate[0, :, None],
            leads=per_token[1],
            offsets=per_candidate[1],
            curvatures=per_candidate[2],
            labels=torch.randint(values, (tokens,)),
            weights=torch.ones(tokens, dtype=torch.float64),
            updates=1,
            least_lead=-math.inf,
        )
        kept = Residuals(residuals, torch.zeros(values, tokens, dtype=torch.int32))
    copy = torch.empty_like(residuals)
    copying = _seconds(lambda: [copy.copy_(residuals) for _ in range(_LAUNCHES)])
    sweeping = _seconds(lambda: [triton_kernel.sweep(kept, step, False) for _ in range(_LAUNCHES)])
    moved = 2 * residuals.nbytes * _LAUNCHES / 1e12
    measured = f"{copying / sweeping:.0%} ({moved / sweeping:.2f} against {moved / copying:.2f} TB/s)"
    return Row("Triton kernel, Czech Case", "70% of a copy's bandwidth", measured, copying / sweeping >= 0.7)


def _czech_rows(splits: Splits) -> list[Row]:
    train, dev = (
        [torch.from_numpy(array).cuda() for array in as_arrays(part)] for part in (splits.train, splits.dev)
    )
    expected: list[int] = []
    plain_sweep(*plain_fit(*train), *dev, 1)
    plain = best_time(lambda: expected.extend(plain_sweep(*plain_fit(*train), *dev, 50)), 1)
    rows = []
    for options in (
        ProbeOptions(estimator="map", engine="triton"),
        ProbeOptions(estimator="map", engine="torch"),
        ProbeOptions(estimator="blend", engine="torch"),
    ):
        seconds = _seconds(lambda options=options: select(unmeasured(splits), options))
        measured, same = f"{seconds:.2f} s", True
        if options.estimator == "map":
            same = select(splits, options).dimensions == expected
            measured += (
                f", {plain / seconds:.1f}× the plain sweep here, {'same' if same else 'OTHER'} dimensions"
            )
        work = f"Czech Case whole, from host memory: `{options.estimator}`, {options.engine} engine"
        rows.append(Row(work, "Under 1 s", measured, same and seconds < 1))
    return rows


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU on this machine.")
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    print_rows(measure())
