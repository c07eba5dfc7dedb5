"""Postgres and Redis, each empty, on loopback, and stopped when its `ExitStack` closes."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from .process import LOAD_CPU, PATIENCE_S, Failed, free_address, serve

#: Postgres refuses to run as root.
NOBODY = 65_534


def redis_command(address: str) -> list[object]:
    host, port = address.split(":")
    return ["redis-server", "--bind", host, "--port", port, "--save", "", "--logfile", os.devnull]


def redis(stack: ExitStack) -> str:
    """Returns its URL."""
    address = free_address()
    serve(stack, redis_command(address), address, LOAD_CPU)
    return f"redis://{address}"


def postgres(stack: ExitStack) -> str:
    """Returns its URL."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        raise Failed("Debian's `postgresql` is not installed")
    directory = stack.enter_context(TemporaryDirectory())
    user = NOBODY if os.getuid() == 0 else None
    if user:
        shutil.chown(directory, user)

    def start(program: str, flags: str) -> subprocess.Popen[bytes]:
        command = ["taskset", "-c", str(LOAD_CPU), str(initdb.with_name(program)), *flags.split()]
        quiet = subprocess.DEVNULL
        return subprocess.Popen(command, cwd=directory, user=user, stdout=quiet, stderr=quiet)

    start("initdb", "-D data -U bench -A trust --no-sync --no-locale").wait()
    host, port = free_address().split(":")
    at = f"-h {host} -p {port}"
    server = stack.enter_context(start("postgres", f"-D data -F {at} --unix_socket_directories="))
    stack.callback(server.send_signal, signal.SIGQUIT)
    deadline = time.monotonic() + PATIENCE_S
    while start("pg_isready", f"-U bench {at}").wait():
        if server.poll() is not None or time.monotonic() > deadline:
            raise Failed("`postgres` did not start")
        time.sleep(0.05)
    return f"postgres://bench@{host}:{port}/postgres"
