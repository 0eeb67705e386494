"""The addresses of the service's other parts and of MLflow's pages, and reaching them over HTTP."""

import ipaddress
import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import requests

LEASE_HEADER = "Dimprobe-Lease"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def session_for(url: str) -> requests.Session:
    session = requests.Session()
    # Clusters often set HTTP_PROXY for everything, and a proxy would not find this machine's loopback.
    session.trust_env = not (is_loopback_url(url) and url.startswith("http://"))
    return session


def answers(url: str, seconds: float = 5, **options: Any) -> bool:
    with session_for(url) as session:
        try:
            return session.get(url, timeout=seconds, **options).ok
        except requests.RequestException:
            return False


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


def curves_page(experiment_ids: Sequence[str], run_ids: Sequence[str], metric: str) -> str:
    """Each run's score against the number of dimensions, in one plot."""
    runs = run_ids[:MOST_CURVES]
    query = _query(runs=runs, metric=metric, experiments=experiment_ids, plot_metric_keys=[metric])
    return f"#/metric?{query}&x_axis=step&{_MODE}"


def _query(**values: object) -> str:
    return urlencode({name: json.dumps(value, separators=(",", ":")) for name, value in values.items()})
