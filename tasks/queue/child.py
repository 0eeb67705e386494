"""A helper process that can be killed at any moment, and that never outlives its parent."""

import os
import signal
import subprocess
import sys
import threading
from importlib import import_module
from multiprocessing.connection import Connection, Pipe

from tasks.config import Config, configure_logs


class Child:
    """Calls the module's `main(config, pipe)` in a fresh interpreter, since torch cannot survive a fork."""

    def __init__(self, module: str, config: Config, environment: dict[str, str] | None = None) -> None:
        self.pipe, far_end = Pipe()
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, module, str(far_end.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[far_end.fileno()],
                env={**os.environ, **(environment or {})},
            )
        self.pipe.send(config)

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def kill(self) -> int:
        """Kill the process. The exit status returned tells how it died, if it was dead already."""
        self.process.kill()
        self.pipe.close()
        if self.process.stdin:
            self.process.stdin.close()
        return self.process.wait()


def _join_parent(module: str, descriptor: str) -> None:
    # Ctrl-C and service managers signal the whole group. It is for the parent to decide what that means.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logs()
    pipe = Connection(int(descriptor))
    os.set_inheritable(pipe.fileno(), False)
    # Imported last, since that can take seconds.
    import_module(module).main(pipe.recv(), pipe)


def _exit_with_parent() -> None:
    # The parent never writes here, so this returns when it is gone, even by `kill -9`.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    _join_parent(*sys.argv[1:])
