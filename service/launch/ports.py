"""Claiming TCP ports."""

import errno
import socket
import time

from probing.errors import DimprobeError

# A server that was just killed may take a moment to let go of its port.
_PATIENCE_SECONDS = 5


def listen(host: str, port: int, option: str) -> socket.socket:
    """A listening socket, or an error that names `option` as the remedy."""
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return _bind(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise DimprobeError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
            if time.monotonic() > give_up:
                raise DimprobeError(
                    f"Port {port} is taken. Stop the program that uses it, or choose another with {option}."
                ) from None
        time.sleep(0.2)


def usual_or_free_port(usual: int) -> int:
    try:
        listener = _bind("127.0.0.1", usual)
    except OSError:
        listener = _bind("127.0.0.1", 0)
    with listener:
        return int(listener.getsockname()[1])


def _bind(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
