"""Child processes, each pinned and each stopped when its `ExitStack` closes."""

import json
import os
import select
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

Sample = dict[str, float]
Argv = Sequence[object]

CPUS = sorted(os.sched_getaffinity(0))
LOAD_CPU, SERVER_CPU = CPUS[0], CPUS[-1]
PATIENCE_S = 60


class Failed(Exception):
    """A program is missing or did not do its part."""


class Child:
    """A program that reads lines and answers in JSON lines."""

    def __init__(
        self, stack: ExitStack, argv: Argv, *cpus: int, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = Path(str(argv[0])).name
        try:
            self.process = subprocess.Popen(
                [str(word) for word in argv],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, **(env or {})},
                preexec_fn=lambda: os.sched_setaffinity(0, cpus),
            )
        except FileNotFoundError:
            raise Failed(f"`{self.name}` is not on the PATH; install it") from None
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        assert self.process.stdin and self.process.stdout
        self.input, self.output = self.process.stdin, self.process.stdout

    def tell(self, line: str) -> None:
        with suppress(BrokenPipeError):  # The next read reports it.
            self.input.write(f"{line}\n".encode())

    def line(self) -> str:
        if not select.select([self.output], [], [], PATIENCE_S)[0]:
            raise Failed(f"`{self.name}` gave no answer in {PATIENCE_S} s")
        if line := self.output.readline():
            return line.decode()
        raise Failed(f"`{self.name}` ended with status {self.process.wait()}")

    def read(self) -> Sample:
        """A value that the program could not give is NaN."""
        fields = json.loads(self.line())
        return {key: float("nan" if value is None else value) for key, value in fields.items()}

    def ask(self, job: object = None) -> Sample:
        self.tell(json.dumps(job))
        return self.read()


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def serve(
    stack: ExitStack, argv: Argv, address: str, cpu: int = SERVER_CPU, protocol: str = "tcp"
) -> list[object]:
    """Starts a server, waits until it listens, and returns the flags that point `load` at it."""
    server = Child(stack, argv, cpu)
    deadline = time.monotonic() + 5
    while not listening(address, protocol):
        if server.process.poll() is not None or time.monotonic() > deadline:
            raise Failed(f"`{server.name}` did not start listening")
        time.sleep(0.002)
    return ["--connect", address, "--pid", server.process.pid]


def listening(address: str, protocol: str = "tcp") -> bool:
    """Looks without connecting, so that the server sees only the load."""
    port = f":{int(address.rpartition(':')[2]):04X}"
    with open(f"/proc/net/{protocol}") as table:
        next(table)
        for row in table:
            _, local, _, state, *_ = row.split()
            if protocol == "tcp" and state != "0A":  # Listeners come first.
                return False
            if local.endswith(port):
                return True
    return False
