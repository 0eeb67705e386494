"""Waiting for another process without going deaf to cancellation."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import BaseFileLock, Timeout

from probing.progress import Progress


@contextmanager
def waiting_for(lock: BaseFileLock, stage: str, progress: Progress) -> Iterator[None]:
    """Hold the lock. Until it is free `stage` is reported, which gives `progress` the chance to raise."""
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            progress(stage, 0, 1)
    try:
        yield
    finally:
        lock.release()
