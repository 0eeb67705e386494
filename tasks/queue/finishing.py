"""Logging a local job to MLflow after its command has returned.

The outbox holds the job until that is done, so whoever next works through it completes what was cut short.
"""

import os
import subprocess
import sys
from contextlib import closing

from tasks.config import Config
from tasks.queue.tracker import Tracker
from tasks.stores import Stores


def log_in_background(job_id: str) -> None:
    """In a process that outlives this one and its terminal, and reads the same environment."""
    silent = subprocess.DEVNULL  # What goes wrong is stored with the job.
    command = [sys.executable, "-P", "-m", __name__, job_id]
    subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent, start_new_session=True)


if __name__ == "__main__":
    os.nice(5)  # The user's next command comes first.
    with closing(Stores(Config())) as home:
        Tracker(home).finish(sys.argv[1])
