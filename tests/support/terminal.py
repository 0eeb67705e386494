"""Running a command as a shell does for somebody who types it."""

import os
import pty
import subprocess
from contextlib import contextmanager, suppress


@contextmanager
def terminal(command):
    """The lines on the screen, as they come. The command leads the foreground, and must succeed."""
    near, far = pty.openpty()
    with (
        os.fdopen(near, encoding="utf-8") as screen,
        subprocess.Popen(
            ["setsid", "--ctty", "--wait", *command], stdin=far, stdout=far, stderr=far
        ) as process,
    ):
        os.close(far)

        def lines():
            with suppress(OSError):  # Linux ends a terminal's output with an error.
                yield from screen

        yield lines()
        rest = "".join(lines())
    assert process.returncode == 0, rest
