"""A Python that has imported everything once, and forks for each command: a fresh one would take ten seconds.

python warm.py SOCKET                     serves
python warm.py SOCKET dimprobe ARGUMENT…  is `dimprobe ARGUMENT…`
python warm.py SOCKET python CODE         is `python -c CODE`
"""

import json
import os
import socket
import sys


def ask(address, *command):
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rw") as lines:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        print(json.dumps([command, os.getcwd(), dict(os.environ)]), file=lines, flush=True)  # noqa: PTH109
        return int(lines.readline() or 1)


def answer(client, *_):
    """In the fork: take the caller's streams, folder and environment, and send back the exit status."""
    import traceback

    from service.cli import main

    for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(stream, number)
    # The server's own `sys.stdout` remembers the kind of file that it was opened on.
    sys.stdout = os.fdopen(1, "w", closefd=False)

    (program, *arguments), folder, environment = json.loads(client.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    status = 0
    try:
        if program == "dimprobe":
            main(arguments, prog_name=program)
        else:
            exec(arguments[0], {"__name__": "__main__"})
    except SystemExit as end:
        status = int(bool(end.code))
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    client.sendall(b"%d\n" % status)


def serve(address):
    import gc
    import pkgutil
    import socketserver
    from importlib import import_module

    for package in map(import_module, ("probing", "tasks", "service")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if "triton" not in module.name:
                import_module(module.name)
    for name in ("mlflow.store.tracking.sqlalchemy_store", "transformers.models.bert.modeling_bert"):
        import_module(name)
    gc.freeze()

    class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
        pass

    Server(address, answer).serve_forever()


if __name__ == "__main__":
    sys.exit(ask(*sys.argv[1:]) if sys.argv[2:] else serve(sys.argv[1]))
