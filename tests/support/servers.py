"""Real Redis, PostgreSQL and MLflow servers, on free loopback ports. Each is a context manager."""

import os
import pwd
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from tasks.network import answers
from tests.support.requirements import program


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition, what, timeout=180):
    """The condition's first true value. The timeout only ends a hang, so it is generous."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return value


class Process:
    """A command in a process group of its own, which can be started again after it is stopped."""

    stop_signal = signal.SIGTERM

    def __init__(self, command, log, environment=None, **options):
        self.command = [str(part) for part in command]
        self.log = Path(log)
        self.environment = environment or {}
        self.options = options
        self.popen = None

    def is_ready(self):
        return True

    @property
    def pid(self):
        return self.popen.pid

    @property
    def is_running(self):
        return self.popen is not None and self.popen.poll() is None

    def output(self):
        return self.log.read_text(errors="replace")

    def launch(self):
        """Start it without waiting."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                env={**os.environ, **{name: str(value) for name, value in self.environment.items()}},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self.options,
            )
        return self

    def start(self):
        """Start it unless it is running, and wait until it answers."""
        if not self.is_running:
            self.kill()
            self.launch()

        def ready():
            assert self.is_running, f"{self.command} exited:\n{self.output()[-3000:]}"
            return self.is_ready()

        try:
            wait_for(ready, lambda: f"{self.command}:\n{self.output()[-3000:]}")
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """Ask it to stop, and return its exit status."""
        if self.is_running:
            self.popen.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(30)
        return self.kill()

    def kill(self):
        """`kill -9` of the whole group."""
        if self.popen is None:
            return None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        status, self.popen = self.popen.wait(), None
        return status

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Redis(Process):
    """Keeps nothing on disk, so a restart loses every message."""

    def __init__(self, folder, certificate=None):
        """`certificate` is a file that holds its key too."""
        self.port = free_port()
        self.url = f"redis{'s' if certificate else ''}://127.0.0.1:{self.port}/0"
        options = [
            "--bind",
            "127.0.0.1",
            "--port",
            0 if certificate else self.port,
            "--save",
            "",
            "--dir",
            folder,
        ]
        if certificate:
            options += ["--tls-port", self.port, "--tls-auth-clients", "no"]
            options += ["--tls-cert-file", certificate, "--tls-key-file", certificate]
        super().__init__([program("redis-server"), *options], Path(folder, "redis.log"))

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)

    def is_ready(self):
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.port)) == 0


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port, and can lose them without a word, as a firewall that restarts does."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.port, self.losses = target, self.server_address[1], 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def lose_connections(self):
        self.losses += 1

    def finish_request(self, near, _):
        losses = self.losses
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                if losses == self.losses:
                    (far if source is near else near).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Postgres(Process):
    stop_signal = signal.SIGINT  # Its fast shutdown, which does not wait for clients.

    def __init__(self, folder):
        installed = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb = Path(program("initdb", also_in=installed)).resolve()
        self.port = free_port()
        # PostgreSQL refuses to run as root, and its own user cannot enter pytest's folders.
        self.data = Path(tempfile.mkdtemp(prefix="dimprobe-postgres-"))
        options = {"cwd": self.data}
        if os.getuid() == 0:
            account = pwd.getpwnam("postgres")
            os.chown(self.data, account.pw_uid, account.pw_gid)
            options |= {"user": account.pw_uid, "group": account.pw_gid}
        create = [initdb, "-D", self.data, "-U", "dimprobe", "--auth=trust", "--no-sync", "--encoding=UTF8"]
        subprocess.run([*create, "--no-locale"], check=True, capture_output=True, **options)
        settings = ["-h", "127.0.0.1", "-p", self.port, "-k", "", "-F"]
        command = [initdb.with_name("postgres"), "-D", self.data, *settings]
        super().__init__(command, Path(folder, "postgres.log"), **options)

    def url(self, database="postgres"):
        return f"postgresql://dimprobe@127.0.0.1:{self.port}/{database}"

    def new_database(self, name=None):
        """The URL of an empty database."""
        name = name or f"test_{uuid.uuid4().hex}"
        import psycopg  # A compute node has no database driver.

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f'CREATE DATABASE "{name}"')
        return self.url(name)

    def is_ready(self):
        import psycopg

        try:
            psycopg.connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True

    def __exit__(self, *_):
        # Its children leave the process group, so it must end them itself.
        self.stop()
        shutil.rmtree(self.data)


class MlflowServer(Process):
    def __init__(self, folder):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        store = [
            "--backend-store-uri",
            f"sqlite:///{folder}/server.db",
            "--artifacts-destination",
            f"{folder}/served",
        ]
        super().__init__(
            [
                sys.executable,
                "-m",
                "mlflow",
                "server",
                "--host",
                "127.0.0.1",
                "--port",
                self.port,
                "--workers",
                1,
                *store,
            ],
            Path(folder, "mlflow.log"),
            {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"},
            cwd=folder,
        )

    def is_ready(self):
        return answers(f"{self.url}/health")
