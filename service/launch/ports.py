"""Claiming TCP ports."""

import errno
import socket

import tenacity

from probing.errors import DimprobeError

# A server that was just killed may take a moment to let go of its port.
_PATIENCE_SECONDS = 5


def listen(host: str, port: int, option: str) -> socket.socket:
    """A listening socket, or an error that names `option` as the remedy."""
    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_taken),
            wait=tenacity.wait_fixed(0.2),
            stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
            reraise=True,
        )(_bind, host, port)
    except OSError as error:
        raise DimprobeError(
            f"Port {port} is taken. Stop the program that uses it, or choose another with {option}."
            if _is_taken(error)
            else f"Cannot listen on {host}, port {port}: {error.strerror}."
        ) from None


def usual_or_free_port(usual: int) -> int:
    try:
        listener = _bind("127.0.0.1", usual)
    except OSError:
        listener = _bind("127.0.0.1", 0)
    with listener:
        return int(listener.getsockname()[1])


def _bind(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _is_taken(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno == errno.EADDRINUSE
