"""Held-out examples under the fitted Gaussians, given the dimensions chosen so far. Exact, in float64.

Choosing a dimension is one step of a pivoted Cholesky factorisation of each covariance. Adding candidate `j` then
adds `r² / s` to an example's squared distance and `log s` to the log-determinant, where `s` is the conditional
variance of `j` and `r` the example's residual after regression on the chosen dimensions.
"""

import math

import torch
from torch import Tensor

from probing.probe.gaussian.gaussians import Gaussians, WeightedExamples


class Conditional:
    def __init__(self, gaussians: Gaussians, examples: WeightedExamples, steps: int) -> None:
        values, width = gaussians.means.shape
        zeros = gaussians.means.new_zeros
        self.gaussians, self.examples, self.device = gaussians, examples, examples.device
        self.size = 0
        self.variances = gaussians.variances().maximum(gaussians.floor)  # (values, width) s
        self.loadings = zeros((values, steps, width))  # the Cholesky factors, transposed
        self.whitened = zeros((values, steps, len(examples)))  # r / √s of each chosen dimension
        self.distances = zeros((values, len(examples)))
        self._log_determinants = zeros((values, 1))
        self._last_column: tuple[int, Tensor] | None = None

    def log_joint(self) -> Tensor:
        """log p(value, chosen dimensions) up to a constant per example: (values, examples)."""
        density = (self.distances + self._log_determinants).mul_(-0.5)
        return density + self.gaussians.log_priors[:, None]

    def losses(self, candidates: Tensor, count_mistakes: bool) -> Tensor:
        """The total loss, in bits or mistakes, on adding each candidate. This is the PyTorch engine."""
        variances = self.variances[:, None, candidates]
        # Folding the prior in here saves a pass over each block.
        constants = (self._log_determinants - 2 * self.gaussians.log_priors[:, None])[..., None]
        constants = constants + variances.log()
        totals = variances.new_zeros(len(candidates))
        for chunk in self.examples.chunks(variances.numel()):
            distances = torch.addcmul(
                self.distances[:, chunk, None],
                self._residuals(candidates, chunk) ** 2,
                variances.reciprocal(),
            )
            logits = distances.add_(constants).mul_(-0.5)
            labels = self.examples.labels[chunk]
            if count_mistakes:
                losses = (logits.max(0).indices != labels[:, None]).double()
            else:
                logits -= logits[labels, torch.arange(len(labels), device=self.device)]
                losses = logits.logsumexp(0) / math.log(2)
            totals += self.examples.weights[chunk] @ losses
        return totals

    def add(self, dimension: int) -> None:
        chosen, size = torch.tensor([dimension], device=self.device), self.size
        deviation = self.variances[:, chosen].sqrt()
        whitened = self._column(dimension) / deviation
        earlier = self.loadings[:, :size]
        row = self.gaussians.covariance_rows(chosen).baddbmm_(earlier[..., chosen].mT, earlier, alpha=-1)
        loading = row[:, 0] / deviation
        self.whitened[:, size], self.loadings[:, size] = whitened, loading
        self.variances = (self.variances - loading**2).maximum(self.gaussians.floor)
        self.distances.addcmul_(whitened, whitened)
        self._log_determinants += 2 * deviation.log()
        self.size, self._last_column = size + 1, None

    def _residuals(self, dimensions: Tensor, chunk: slice) -> Tensor:
        """(values, examples, dimensions)"""
        if len(dimensions) == 1:
            return self._column(int(dimensions))[:, chunk, None]
        residuals = self.examples.columns(dimensions, chunk) - self.gaussians.means[:, None, dimensions]
        whitened = self.whitened[:, : self.size, chunk]
        return residuals.baddbmm_(whitened.mT, self.loadings[:, : self.size, dimensions], alpha=-1)

    def _column(self, dimension: int) -> Tensor:
        """One dimension's residuals, (values, examples).

        The last is cached, since the one scored is usually chosen next.
        """
        if self._last_column is None or self._last_column[0] != dimension:
            # As a row, the product runs along the examples and is many times faster.
            row = self.examples.column(dimension) - self.gaussians.means[:, dimension, None, None]
            loadings = self.loadings[:, None, : self.size, dimension]
            row.baddbmm_(loadings, self.whitened[:, : self.size], alpha=-1)
            self._last_column = dimension, row[:, 0]
        return self._last_column[1]
