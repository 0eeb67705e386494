"""The paper's probe: fit a Gaussian per value on train, and select dimensions greedily on dev.

At each step a fused float32 kernel gives a lower bound on every candidate's loss, and only the few candidates whose
bound is near the best are scored exactly. Every wrong value adds to an example's loss, so the kernel may skip the
values that are already improbable and still give a lower bound.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from probing.devices import resolve_device
from probing.errors import DimprobeError
from probing.probe.examples import Examples, Outline
from probing.probe.gaussian.conditional import Conditional
from probing.probe.gaussian.gaussians import (
    Gaussians,
    WeightedExamples,
    block_length,
    maximum_likelihood,
    measure,
    panels,
    posterior_mode,
)
from probing.probe.gaussian.kernel import Kernel, Residuals, Step
from probing.progress import Progress
from probing.schema import migrations
from probing.schema.probe_request import Engine, ProbeOptions
from probing.stats.intervals import Floats

# Stands for −∞, since the CPU kernel is compiled on the assumption that all numbers are finite.
_NO_LEAST = -3e38


class LossBounds:
    """Lower bounds on every candidate's loss. Residuals are kept up to `budget` bytes, and the rest recomputed."""

    def __init__(self, state: Conditional, kernel: Kernel, budget: int) -> None:
        self._state, self._kernel = state, kernel
        values, width = state.variances.shape
        # In units of each dimension's spread, so that float32 serves whatever the vectors' scale.
        self._scale = state.gaussians.spread.reciprocal()
        self._block = block_length(values * width // 2, state.device)
        kept = min(len(state.examples), budget // (4 * values * width))
        self._loadings = torch.zeros_like(state.loadings, dtype=torch.float32)
        self._kept = _with_updates(_uninitialised((values, kept, width), state.device), 0)
        for start in range(0, kept, self._block):
            examples = slice(start, min(start + self._block, kept))
            self._centre(examples, out=self._kept.cells[:, examples])

    def losses(self, count_mistakes: bool, slack: float = 0.0) -> Tensor:
        """Each candidate's total, in bits or mistakes. Call once after each `Conditional.add`.

        `slack` is about the most that an example's loss may fall short by.
        """
        state, kept = self._state, self._kept.cells.shape[1]
        step = self._step(slack)
        totals = torch.zeros_like(self._scale)
        if kept:
            totals += self._kernel(self._kept, step.of_examples(slice(kept)), count_mistakes)
        # The kernel applies the latest update itself.
        earlier = max(state.size - 1, 0)
        for start in range(kept, len(state.examples), self._block):
            examples = slice(start, start + self._block)
            cells = self._centre(examples)
            cells.baddbmm_(
                step.whitened[:, :earlier, examples].float().mT, step.loadings[:, :earlier], alpha=-1
            )
            totals += self._kernel(_with_updates(cells, earlier), step.of_examples(examples), count_mistakes)
        return totals

    def _centre(self, examples: slice, out: Tensor | None = None) -> Tensor:
        means = self._state.gaussians.means
        # The shared offset is subtracted in float64, where it costs no precision.
        vectors = self._state.examples.block(examples).sub_(means[0]).mul_(self._scale).float()
        return torch.sub(vectors, ((means - means[0]) * self._scale).float()[:, None], out=out)

    def _step(self, slack: float) -> Step:
        state = self._state
        to_bits = 1 / math.log(2)
        # Before the first choice this row is still zero, and the update changes nothing.
        latest = max(state.size - 1, 0)
        self._loadings[:, latest] = state.loadings[:, latest] * self._scale
        variances = state.variances * self._scale**2
        log_joint = state.log_joint()
        leads = ((log_joint - log_joint.gather(0, state.examples.labels[None])) * to_bits).float()
        return Step(
            whitened=state.whitened,
            loadings=self._loadings,
            leads=leads,
            offsets=((variances / variances[0]).log() * (to_bits / 2)).float(),
            curvatures=(to_bits / 2 / variances).float(),
            labels=state.examples.labels,
            weights=state.examples.weights,
            updates=state.size,
            least_lead=math.log2(slack / (len(leads) - 1)) if slack else _NO_LEAST,
        )


def _with_updates(cells: Tensor, updates: int) -> Residuals:
    return Residuals(cells, torch.full(cells.shape[:2], updates, dtype=torch.int32, device=cells.device))


def _uninitialised(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=torch.float32, device=device)
    # NumPy allocates huge pages, which are faster on first use. Its arrays are not aligned to a cache line, so this
    # is.
    cells = np.empty(math.prod(shape) + 16, np.float32)
    return torch.from_numpy(cells[-cells.ctypes.data % 64 // 4 :][: len(cells) - 16].reshape(shape))


# How far float32 rounding may lift an estimate: in bits per example, and as a share of the loss.
_ABSOLUTE_ROUNDING, _RELATIVE_ROUNDING = 3e-7, 1e-4
# Duplicate dimensions can differ in their last bits, and should still tie.
_TIE = 1e-12
# The next step's slack is the gap in loss between the second candidate and the one of this rank.
_LEADERS = 16
# On a CPU, the fitted model and the kept residuals together stay within this.
_CPU_BYTES = 1_200_000_000


def choose(
    gaussians: Gaussians,
    dev: WeightedExamples,
    candidates: NDArray[np.bool_],
    steps: int,
    options: ProbeOptions,
) -> Iterator[int]:
    """Yield columns in the order selected, each for its loss on dev."""
    state = Conditional(gaussians, dev, steps)
    fast = _loss_bounds(state, options.engine, gaussians.moments.scatters.nbytes)
    remaining = torch.tensor(candidates, device=state.device)
    count_mistakes = options.criterion == "accuracy"
    examples, slack = dev.weights.sum().item(), 0.0
    for _ in range(steps):
        if fast:
            # An estimate that overflowed says nothing, so its candidate is scored exactly.
            estimates = fast.losses(count_mistakes, slack).nan_to_num(0, 0, 0)
            bounds = estimates * (1 - _RELATIVE_ROUNDING) - _ABSOLUTE_ROUNDING * examples
            slack = _slack(bounds[remaining]) / examples
        else:
            bounds = torch.zeros_like(remaining, dtype=torch.float64)
        column = _best(state, bounds.masked_fill(~remaining, math.inf), count_mistakes)
        yield column
        remaining[column] = False
        state.add(column)


def _slack(bounds: Tensor) -> float:
    """How loose the next bounds may be while still, most likely, leaving few candidates to score exactly."""
    leaders = bounds.topk(min(_LEADERS, len(bounds)), largest=False).values
    return float(leaders[-1] - leaders[:2].max())


def _best(state: Conditional, bounds: Tensor, count_mistakes: bool) -> int:
    """Score candidates exactly until no other's lower bound could beat the best. Ties go to the lowest."""
    losses = torch.full_like(bounds, math.inf)
    unscored = bounds == bounds.min()
    while len(batch := unscored.nonzero()[:, 0]):
        losses[batch] = state.losses(batch, count_mistakes)
        bounds[batch] = math.inf
        unscored = bounds <= losses.min()
    if not losses.min().isfinite():
        raise DimprobeError(
            "This estimator's arithmetic broke down: some vectors are many orders of magnitude larger than "
            "the rest. Use estimator 'blend', which withstands outliers.",
            field="estimator",
        )
    return int((losses <= losses.min() * (1 + _TIE)).nonzero()[0])


def _loss_bounds(state: Conditional, engine: Engine, model_bytes: int) -> LossBounds | None:
    """None where the engine is PyTorch, which scores every candidate exactly."""
    on_gpu = state.device.type == "cuda"
    if engine == "torch" or (engine == "auto" and on_gpu):
        return None
    kernel = import_module(f"probing.probe.gaussian.{'triton' if engine == 'triton' else 'numba'}_kernel")
    budget = torch.cuda.mem_get_info(state.device)[0] // 2 if on_gpu else max(_CPU_BYTES - model_bytes, 0)
    return LossBounds(state, kernel.sweep, budget)


@dataclass(frozen=True)
class GaussianProbe:
    format_version: ClassVar[int] = 1

    dimensions: list[int]
    log_priors: Floats  # (values,)
    means: Floats  # (values, dimensions)
    factors: Floats  # (values, dimensions, dimensions) lower Cholesky factors
    temperatures: Floats  # (dimensions,) what divides the log-densities on each prefix
    dof: float | None = None
    """The degrees of freedom of a stored Student-t probe.

    Only stored probes have these, or temperatures other than 1.
    """

    @property
    def covariances(self) -> Floats:
        return self.factors @ self.factors.transpose(0, 2, 1)

    @property
    def temperature(self) -> float:
        return float(self.temperatures[-1])

    def arrays(self) -> dict[str, Floats]:
        arrays = {
            "log_priors": self.log_priors,
            "means": self.means,
            "covariances": self.covariances,
            "factors": self.factors,
            "temperatures": self.temperatures,
        }
        return arrays if self.dof is None else {**arrays, "dof": np.array([self.dof])}

    @classmethod
    def from_arrays(cls, dimensions: list[int], arrays: dict[str, Floats]) -> "GaussianProbe":
        arrays = migrations.gaussian_arrays(arrays)
        dof = arrays["dof"].item() if "dof" in arrays else None
        return cls(
            dimensions, arrays["log_priors"], arrays["means"], arrays["factors"], arrays["temperatures"], dof
        )

    def prefix_log_proba(self, points: Floats) -> Floats:
        """Log-probabilities, (prefixes, examples, values). One triangular solve serves every prefix."""
        log_priors, means, factors, temperatures = map(
            torch.from_numpy, (self.log_priors, self.means, self.factors, self.temperatures)
        )
        centred = torch.from_numpy(points).T - means[..., None]
        distances = torch.linalg.solve_triangular(factors, centred, upper=False).square_().cumsum(1)
        if self.dof is not None:
            sizes = torch.arange(1, len(self.dimensions) + 1)[:, None]
            distances = (distances / (self.dof - 2)).log1p_() * (self.dof + sizes)
        log_determinants = 2 * factors.diagonal(dim1=1, dim2=2).log().cumsum(1)[..., None]
        logits = -0.5 * (distances + log_determinants) / temperatures[:, None] + log_priors[:, None, None]
        return logits.log_softmax(0).permute(1, 2, 0).numpy()


def marginal(gaussians: Gaussians, dimensions: list[int]) -> GaussianProbe:
    """The probe on these dimensions.

    A Gaussian's marginal is a block of its mean and covariance, so nothing is refitted.
    """
    chosen = torch.tensor(dimensions, device=gaussians.means.device)
    rest = gaussians.covariance_rows(chosen)[..., chosen].cpu().numpy()
    floors = gaussians.floor[chosen].cpu().numpy()
    # Cholesky by hand, to hold each conditional variance to its floor as selection does.
    factors = np.zeros_like(rest)
    for step, floor in enumerate(floors):
        column = rest[:, step:, step] - np.einsum(
            "vij,vj->vi", factors[:, step:, :step], factors[:, step, :step]
        )
        column[:, 0] = column[:, 0].clip(min=floor)
        factors[:, step:, step] = column / np.sqrt(column[:, :1])
    return GaussianProbe(
        dimensions=dimensions,
        log_priors=gaussians.log_priors.cpu().numpy(),
        means=gaussians.means[:, chosen].cpu().numpy(),
        factors=factors,
        temperatures=np.ones(len(dimensions)),
    )


# A bound on float32's relative error in a Mahalanobis distance, with a margin of 20, for uncorrelated dimensions.
_ROUNDING = 1e-6


def full_accuracy(gaussians: Gaussians, examples: WeightedExamples) -> float | None:
    """Accuracy on every dimension that varies, or None if a covariance is singular there."""
    try:
        logits, errors = _logits(gaussians, examples, torch.arange(len(examples)), torch.float32)
        # Float32 takes half the time, and settles all but the close calls.
        best = logits.max(0).indices[None]
        rivals = (logits + errors).scatter(0, best, -torch.inf).amax(0)
        close = ~((logits - errors).gather(0, best)[0] > rivals)
        if close.any():
            logits[:, close] = _logits(gaussians, examples, close.nonzero()[:, 0].cpu(), torch.float64)[0]
    except torch.linalg.LinAlgError:
        return None
    correct = logits.max(0).indices == examples.labels
    return float(examples.weights[correct].sum() / examples.weights.sum())


def _logits(
    gaussians: Gaussians, examples: WeightedExamples, chosen: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """These examples' logits, and how far float32 may be from each: (values, chosen) both."""
    scatters, varying, spread = gaussians.moments.scatters, gaussians.total_variance > 0, gaussians.spread
    values, width = gaussians.means.shape
    size = int(varying.sum())
    logits, errors = scatters.new_empty((2, values, len(chosen)))
    parts = chosen.split(block_length(min(width, 768), examples.device))
    # One matrix, factorised in place for each value: at a width of thousands, more would take gigabytes.
    factor = torch.empty_like(scatters[0]).T
    for value, variances in enumerate(gaussians.variances().maximum(gaussians.floor)):
        torch.mul(scatters[value], gaussians.scale[value], out=factor.T)
        factor.diagonal().copy_(variances)
        torch.linalg.cholesky(factor, out=factor)
        if (factor.diagonal() ** 2 < gaussians.floor / 2).any():
            raise torch.linalg.LinAlgError
        # In units of each dimension's spread, so that float32 serves whatever the vectors' scale.
        scaled = factor.div_(spread[:, None]).to(dtype)
        centred = (examples.block(part).sub_(gaussians.means[value]) for part in parts)
        distances = torch.cat([_distances(rows.mul_(varying / spread).to(dtype), scaled) for rows in centred])
        pivots = factor.diagonal()[varying]
        logits[value] = -0.5 * distances - pivots.log().sum()
        errors[value] = _ROUNDING * (distances + size) / pivots.min().clamp(max=1)
    return logits + gaussians.log_priors[:, None], errors


def _distances(rows: Tensor, factor: Tensor) -> Tensor:
    """Each `‖factor⁻¹ row‖²`; overwrites the rows. By panels, most of the solve is a faster matrix product."""
    for panel in panels(rows):
        earlier = slice(panel.start)
        rest = rows[:, panel].addmm_(rows[:, earlier], factor[panel, earlier].T, alpha=-1)
        torch.linalg.solve_triangular(factor[panel, panel], rest.T, upper=False, out=rest.T)
    return rows.square_().sum(1).double()


_SMALLEST = 1e-150


class GaussianModel:
    """A Gaussian's marginal is part of its mean and covariance, so one fit is a probe of every subset of dimensions."""

    def __init__(self, train: Examples, dev: Examples, values: list[Any], options: ProbeOptions) -> None:
        device = resolve_device(options.device)
        _check_room(train.width, len(values), options, device)
        if train.extent.sizes.max() < _SMALLEST:
            raise DimprobeError(
                f"No number in the train vectors reaches {_SMALLEST}, so their squares vanish. Scale them up, or "
                "use estimator 'blend'.",
                field="estimator",
            )
        self._train, self._values, self._options = train, values, options
        self.device = device.type
        self.settings: dict[str, float] = {}
        moments = measure([train], len(values), device)
        if options.estimator == "map":
            self.settings["prior_dof"] = options.prior_dof or train.width + 2.0
            gaussians = posterior_mode(moments, self.settings["prior_dof"])
        else:
            gaussians = maximum_likelihood(moments)
        self.gaussians = gaussians.diagonal() if options.diagonal else gaussians
        self.dev = WeightedExamples(dev, device)
        self.dev.pin()

    def select(self, progress: Progress) -> GaussianProbe:
        candidates = self._train.candidates()
        steps, columns = min(self._options.k, int(candidates.sum())), []
        for column in choose(self.gaussians, self.dev, candidates, steps, self._options):
            columns.append(column)
            progress("selecting", len(columns), steps)
        if self._options.estimator == "mle":
            _check_regular(marginal(self.gaussians, columns), self.gaussians, self._values)
        return self.marginal(self._train.dimensions[columns].tolist())

    def marginal(self, dimensions: list[int]) -> GaussianProbe:
        probe = marginal(self.gaussians, self._train.places(list(dimensions)))
        return replace(probe, dimensions=list(dimensions))

    def outline(self, dimensions: list[int]) -> Outline:
        probe = self.marginal(dimensions)
        return Outline(probe.means, probe.covariances)

    def full_accuracy(self, test: Examples) -> float | None:
        """The accuracy on all the dimensions. None if only a shortlist was kept."""
        if test.shortlist:
            return None
        examples = WeightedExamples(test, self.gaussians.means.device)
        examples.pin()
        return full_accuracy(self.gaussians, examples)


def _check_regular(probe: GaussianProbe, gaussians: Gaussians, values: list[Any]) -> None:
    floors = gaussians.floor[probe.dimensions].cpu().numpy()
    singular = np.argwhere(2 * floors[:, None] > probe.factors.diagonal(axis1=1, axis2=2).T ** 2)
    if len(singular):
        step, value = singular[0]
        raise DimprobeError(
            f"The mle covariance of value {values[value]!r} ({gaussians.moments.counts[value]:.0f} training "
            f"examples) is singular at step {step + 1}: dimension {probe.dimensions[step]} is constant there, or "
            f"follows from those before it. Use estimator 'blend'{f', or k = {step}' if step else ''}.",
            field="estimator",
        )


def _check_room(width: int, values: int, options: ProbeOptions, device: torch.device) -> None:
    # A scatter for each value, and two more to work in.
    needed = 8 * (values + 2) * width**2
    free = psutil.virtual_memory().available if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]
    if needed > free:
        raise DimprobeError(
            f"The {options.estimator} estimator needs {needed / 1e9:,.0f} GB for {values} covariances of "
            f"{width:,} dimensions, and {free / 1e9:.0f} GB is available. Use estimator 'blend', which forms "
            "none, or name one layer.",
            field="estimator",
        )
