"""Reaching the service's other parts over HTTP, on this machine or another."""

import ipaddress
from typing import Any
from urllib.parse import urlsplit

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
