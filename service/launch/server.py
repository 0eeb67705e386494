"""The API under gunicorn, with the sweeper beside it."""

from typing import Any

from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from probing.errors import DimprobeError
from service.api.app import create_app
from service.api.limits import Limits
from service.launch.ports import listen
from tasks.addresses import is_loopback
from tasks.config import Config
from tasks.logs import configure_logs
from tasks.queue.backend import Backend
from tasks.queue.sweeper import Sweeper
from tasks.stores import Stores

_SHORTEST_TOKEN = 16


def run_api(config: Config, host: str, port: int) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    _check_exposure(config, host)
    limits = Limits()
    listener = listen(host, port, "--port")
    configure_logs()
    # Migrate before the fork, where a failure is one message and not a loop of dying workers.
    Stores(config).close()
    _Server(config, limits, listener.detach()).run()


def _check_exposure(config: Config, host: str) -> None:
    if not is_loopback(host) and len(config.token or "") < _SHORTEST_TOKEN:
        raise DimprobeError(
            f"Listening on {host or 'every address'} lets other machines in, so DIMPROBE_TOKEN must be set, to "
            f"{_SHORTEST_TOKEN} characters or more. Make one with: openssl rand -hex 32"
        )


class _Server(BaseApplication):
    """One process, since requests only wait on the database, and each process runs a sweeper."""

    def __init__(self, config: Config, limits: Limits, descriptor: int) -> None:
        self._config = config
        self._limits = limits
        self._descriptor = descriptor
        self._sweeper: Sweeper | None = None
        super().__init__()

    def load_config(self) -> None:
        options = {
            "bind": f"fd://{self._descriptor}",
            "workers": 1,
            "worker_class": "gthread",
            "threads": 16,
            "timeout": 120,
            "graceful_timeout": 10,
            # An idle connection would make a shutdown wait out the whole graceful timeout.
            "keepalive": 0,
            "control_socket_disable": True,
            "logger_class": _Logger,
            "worker_exit": lambda _arbiter, _worker: self._stop_sweeper(),
        }
        for name, value in options.items():
            # Older versions have no control socket.
            if name in self.cfg.settings:
                self.cfg.set(name, value)

    def load(self) -> Flask:
        """Runs after the fork, which neither threads nor connections survive."""
        backend = Backend(self._config)
        self._sweeper = Sweeper(backend)
        self._sweeper.start()
        return create_app(backend, self._limits)

    def _stop_sweeper(self) -> None:
        if self._sweeper:
            self._sweeper.stop()


class _Logger(Logger):
    """Leaves gunicorn's lines to the root logger, which writes JSON."""

    def setup(self, cfg: Any) -> None:
        super().setup(cfg)
        self.error_log.handlers.clear()
        self.error_log.propagate = True
