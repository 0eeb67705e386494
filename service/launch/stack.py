"""Serving the API under gunicorn, alone or with MLflow and a worker as children of one process."""

import errno
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import tenacity
from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from probing.errors import DimprobeError
from service.api.app import create_app
from service.api.routing import Limits
from service.terminal import remark
from tasks.config import MLFLOW_USER, Config, configure_logs
from tasks.network import answers, is_loopback
from tasks.pages import runs_page
from tasks.queue.backend import Backend
from tasks.queue.sweeper import Sweeper
from tasks.stores import Stores
from tasks.tracking.runs import experiment_id, prepare_store

_SHORTEST_TOKEN = 16
# A server that was just killed may take a moment to let go of its port.
_PATIENCE_SECONDS = 5


def run_api(config: Config, host: str, port: int) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    config = config.with_secrets()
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
            f"Listening on {host or 'every address'} lets other machines in, so DIMPROBE_TOKEN must have "
            f"{_SHORTEST_TOKEN} characters or more. Unset it, or make one with: openssl rand -hex 32"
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


HOST = "127.0.0.1"
# -P keeps a tasks.py in the user's working folder from shadowing ours.
_PYTHON = [sys.executable, "-P", "-m"]
_STARTUP_SECONDS = 300
_MOST_RESTARTS_A_MINUTE = 3


@dataclass
class _Child:
    name: str
    command: list[str]
    environment: dict[str, str]
    log_file: Path
    restarts: list[float] = field(default_factory=list)

    def start(self) -> None:
        with self.log_file.open("ab") as log:
            # In a session of its own, Ctrl-C reaches only the launcher, which stops things in order.
            self.process = subprocess.Popen(
                [*_PYTHON, "service.launch.tether", *self.command],
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def release(self) -> None:
        """Ask the process to stop."""
        if self.process.stdin:
            self.process.stdin.close()

    def has_ended(self) -> bool:
        return self.process.poll() is not None


class Stack:
    def __init__(self, config: Config, port: int, mlflow_port: int, log_file: Path) -> None:
        self.api_url = f"http://{HOST}:{port}"
        self.owns_mlflow = not config.tracks_on_server
        self.mlflow_url = f"http://{HOST}:{mlflow_port}" if self.owns_mlflow else config.mlflow_url
        self._runs_page = ""
        self._config = config.with_secrets()
        self._port = port
        self._mlflow_port = mlflow_port
        self._log_file = log_file
        self._children: list[_Child] = []
        self._check_before_starting()

    @property
    def docs_link(self) -> str:
        """The API's documentation, logged in."""
        return f"{self.api_url}/docs?{urlencode({'token': self._config.token})}"

    def mlflow_link(self, page_url: str | None = None) -> str | None:
        """A page of MLflow, by default its runs. If this stack started MLflow, the link logs in."""
        if not self.owns_mlflow:
            return page_url or self.mlflow_url
        page = urlsplit(page_url or self._runs_page).fragment
        login = f"{MLFLOW_USER}:{quote(self._config.mlflow_password or '', safe='')}"
        return f"http://{login}@{HOST}:{self._mlflow_port}/?then={quote(page, safe='/?=')}"

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block starts once every part answers. Within it SIGTERM acts as Ctrl-C does."""
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, signal.default_int_handler)
        try:
            self._start()
            yield
        finally:
            for child in self._children:
                child.release()
            for child in self._children:
                child.process.wait()

    def _start(self) -> None:
        self._spawn("The API", "service.cli", "api", "--port", str(self._port))
        self._spawn("The worker", "service.cli", "worker")
        if self.owns_mlflow:
            experiment = experiment_id(prepare_store(self._config), self._config)
            self._runs_page = runs_page(experiment)
            self._spawn("MLflow", *self._mlflow_arguments())
            self._await("MLflow", f"{self.mlflow_url}/health")
        self._await("The API", f"{self.api_url}/healthz")

    def revive(self) -> None:
        """Restart whatever has died, unless it keeps dying."""
        for child in filter(_Child.has_ended, self._children):
            now = time.monotonic()
            child.restarts = [now, *(then for then in child.restarts if now - then < 60)]
            if len(child.restarts) > _MOST_RESTARTS_A_MINUTE:
                raise DimprobeError(f"{child.name} keeps stopping. {self._where_to_look()}")
            remark(f"{child.name} stopped, and is being started again.")
            child.release()
            child.start()

    def _check_before_starting(self) -> None:
        """Check the ports and settings here, so that a mistake is one message and not a line in a child's log."""
        if self.owns_mlflow and self._port == self._mlflow_port:
            raise DimprobeError(
                f"The API and MLflow cannot both use port {self._port}. Change --mlflow-port."
            )
        Limits()
        listen(HOST, self._port, "--port").close()
        if self.owns_mlflow:
            listen(HOST, self._mlflow_port, "--mlflow-port").close()
        Stores(self._config).close()
        self._log_file.touch(mode=0o600)

    def _mlflow_arguments(self) -> list[str]:
        return [
            *(
                "service.launch.mlflow_server",
                "--host",
                HOST,
                "--port",
                str(self._mlflow_port),
                "--workers",
                "1",
            ),
            *("--artifacts-destination", str(self._config.mlflow_files)),
            *("--uvicorn-opts", "--log-level warning"),
        ]

    def _spawn(self, name: str, *arguments: str) -> None:
        environment = {
            **os.environ,
            "DIMPROBE_URL": self.api_url,
            "DIMPROBE_MLFLOW_URL": self._config.mlflow_url or self.mlflow_url or "",
            # Not an argument, which every user of the machine could read.
            "MLFLOW_BACKEND_STORE_URI": self._config.tracking_uri,
        }
        child = _Child(name, [*_PYTHON, *arguments], environment, self._log_file)
        child.start()
        self._children.append(child)

    def _await(self, name: str, url: str) -> None:
        give_up = time.monotonic() + _STARTUP_SECONDS
        while not answers(url):
            if dead := next(filter(_Child.has_ended, self._children), None):
                raise DimprobeError(f"{dead.name} did not start. {self._where_to_look()}")
            if time.monotonic() > give_up:
                raise DimprobeError(f"{name} gave no answer in {_STARTUP_SECONDS} s. {self._where_to_look()}")
            time.sleep(0.2)

    def _where_to_look(self) -> str:
        last_line = self._log_file.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"Its log is in {self._log_file}, which ends: {last_line[:500]}"
