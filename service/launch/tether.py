"""Run a command only for as long as this process's stdin stays open.

The launcher holds the other end of that pipe. The system closes it however the launcher ends, so not even
`kill -9` leaves a server behind. Must be the leader of a process group of its own.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

GRACE_SECONDS = 20


def run_tethered(command: list[str]) -> None:
    finished = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: finished.set())
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def finish_after(event: Callable[[], object]) -> None:
        event()
        finished.set()

    for event in (sys.stdin.buffer.read, child.wait):
        threading.Thread(target=finish_after, args=[event], daemon=True).start()
    finished.wait()
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    # Takes along whatever the child left running, and this process.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run_tethered(sys.argv[1:])
