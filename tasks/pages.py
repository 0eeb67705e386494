"""Addresses of MLflow's pages, from its front page on."""

import json
from collections.abc import Sequence
from urllib.parse import quote, urlencode

MOST_CURVES = 40
# Without this, MLflow opens in its mode for chat applications, which hides runs.
_MODE = "workflowType=machine_learning"


def runs_page(experiment_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs?{_MODE}"


def run_page(experiment_id: str, run_id: str, artifact: str | None = None) -> str:
    file = f"/artifacts/{quote(artifact)}" if artifact else ""
    return f"#/experiments/{experiment_id}/runs/{run_id}{file}?{_MODE}"


def comparison_page(experiment_ids: Sequence[str], run_ids: Sequence[str]) -> str:
    return f"#/compare-runs?{_query(runs=run_ids, experiments=experiment_ids)}&{_MODE}"


def curves_page(experiment_ids: Sequence[str], run_ids: Sequence[str], metrics: Sequence[str]) -> str:
    """Each run's score against the number of dimensions, in one plot."""
    runs = run_ids[:MOST_CURVES]
    query = _query(runs=runs, metric=metrics[0], experiments=experiment_ids, plot_metric_keys=metrics)
    return f"#/metric?{query}&x_axis=step&{_MODE}"


def _query(**values: object) -> str:
    return urlencode({name: json.dumps(value, separators=(",", ":")) for name, value in values.items()})
