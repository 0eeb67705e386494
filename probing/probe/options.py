"""The names of the probe's choices. Light, so that a request can be validated without torch."""

from typing import Literal

Estimator = Literal["crossfit", "pooled", "map", "mle", "student"]
Criterion = Literal["likelihood", "mi", "accuracy"]
Engine = Literal["auto", "numba", "torch", "triton"]

DEFAULT_ESTIMATOR: Estimator = "pooled"
DEFAULT_K = 50
