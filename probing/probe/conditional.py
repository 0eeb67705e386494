"""Held-out tokens under the fitted Gaussians, given the dimensions chosen so far. Exact, in float64.

Choosing a dimension is one step of a pivoted Cholesky factorisation of each covariance. Adding candidate
`j` then adds `r² / s` to a token's squared distance and `log s` to the log-determinant, where `s` is the
conditional variance of `j` and `r` the token's residual after regression on the chosen dimensions.
"""

import math

import torch
from torch import Tensor

from probing.probe.estimators import Gaussians, log_density
from probing.probe.reading import Tokens


class Conditional:
    def __init__(self, gaussians: Gaussians, tokens: Tokens, steps: int, temperature: float = 1.0) -> None:
        values, width = gaussians.means.shape
        zeros = gaussians.means.new_zeros
        self.gaussians, self.tokens, self.device = gaussians, tokens, tokens.device
        self.temperature = temperature
        self.size = 0
        self.variances = gaussians.variances().maximum(gaussians.floor)  # (values, width) s
        self.loadings = zeros((values, steps, width))  # the Cholesky factors, transposed
        self.whitened = zeros((values, steps, len(tokens)))  # r / √s of each chosen dimension
        self.distances = zeros((values, len(tokens)))
        self._log_determinants = zeros((values, 1))

    def log_joint(self) -> Tensor:
        """(values, tokens), on adding a dimension with `r = 0` and `s = 1`. Up to a constant per token."""
        density = log_density(self.distances, self._log_determinants, self.size + 1, self.gaussians.dof)
        return density + self.gaussians.log_priors[:, None]

    def losses(self, candidates: Tensor, count_mistakes: bool) -> Tensor:
        """Each candidate's total over the tokens, in bits or mistakes. This is the PyTorch engine."""
        variances = self.variances[:, None, candidates]
        # Folding the prior in here saves a pass over each block.
        constants = (self._log_determinants - 2 * self.gaussians.log_priors[:, None])[..., None]
        constants = constants + variances.log()
        totals = variances.new_zeros(len(candidates))
        for span in self.tokens.spans(variances.numel()):
            distances = self._residuals(candidates, span).square_().div_(variances)
            distances += self.distances[:, span, None]
            logits = log_density(distances, constants, self.size + 1, self.gaussians.dof)
            labels = self.tokens.labels[span]
            if count_mistakes:
                losses = (logits.max(0).indices != labels[:, None]).double()
            else:
                logits -= logits[labels, torch.arange(len(labels), device=self.device)]
                losses = logits.div_(self.temperature).logsumexp(0) / math.log(2)
            totals += self.tokens.weights[span] @ losses
        return totals

    def add(self, dimension: int) -> None:
        chosen, size = torch.tensor([dimension], device=self.device), self.size
        deviation = self.variances[:, chosen].sqrt()
        whitened = self._residuals(chosen, slice(None))[..., 0] / deviation
        earlier = self.loadings[:, :size]
        row = self.gaussians.covariance_rows(chosen).baddbmm_(earlier[..., chosen].mT, earlier, alpha=-1)
        loading = row[:, 0] / deviation
        self.whitened[:, size], self.loadings[:, size] = whitened, loading
        self.variances = (self.variances - loading**2).maximum(self.gaussians.floor)
        self.distances += whitened**2
        self._log_determinants += 2 * deviation.log()
        self.size += 1

    def _residuals(self, dimensions: Tensor, span: slice) -> Tensor:
        """(values, tokens, dimensions)"""
        residuals = self.tokens.columns(dimensions, span) - self.gaussians.means[:, None, dimensions]
        if len(dimensions) == 1:
            # As a row, which is the same memory, the product runs along the tokens and is many times faster.
            loadings = self.loadings[:, : self.size, dimensions].mT
            residuals.view(len(residuals), 1, -1).baddbmm_(
                loadings, self.whitened[:, : self.size, span], alpha=-1
            )
            return residuals
        whitened = self.whitened[:, : self.size, span]
        return residuals.baddbmm_(whitened.mT, self.loadings[:, : self.size, dimensions], alpha=-1)
