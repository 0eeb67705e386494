"""What a supervisor and its runner say to each other, besides a `Failure`."""

from dataclasses import dataclass
from pathlib import Path

from tasks.job import Job
from tasks.table.leases import Lease


@dataclass(frozen=True)
class Order:
    job: Job
    lease: Lease
    scratch: Path


class Stop:
    """Asks the runner to leave its job at the next report of progress."""


class Stopped:
    """The runner left its job unfinished."""


@dataclass(frozen=True)
class Success:
    outcome: str
