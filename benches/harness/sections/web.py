"""One axum router on ringfence and on tokio, and a file beside nginx."""

import os
import re
import socket
import ssl
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ..bench import Bench
from ..process import LOAD_CPU, PATIENCE_S, Argv, Failed, Sample, free_address, serve

RUNTIMES = ("ringfence", "tokio")
LARGE = 64 * 1024
PROTOCOLS = {
    "HTTP/1.1": "--h1 --clients 32",
    "HTTP/2": "--clients 8 --max-concurrent-streams 16",
}
#: The path of each, and how many requests make a slice.
REQUESTS = {
    "`/hello`": ("hello", 12_000),
    "64 KiB reply": ("large", 2_500),
    "64 KiB upload": ("upload", 1_500),
}
NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    keepalive_requests 1000000;
    sendfile on;
    server {{ listen {address}; root .; }}
}}
"""


def output_of(*argv: object) -> str:
    try:
        words = ["taskset", "--cpu-list", str(LOAD_CPU), *map(str, argv)]
        done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S)
    except subprocess.TimeoutExpired:
        raise Failed(f"`{argv[0]}` did not end in {PATIENCE_S} s") from None
    if done.returncode:
        raise Failed(f"`{argv[0]}` failed: {done.stderr.strip()}")
    return done.stdout


def make_pem(stack: ExitStack) -> Path:
    """A certificate for `localhost`, and its key."""
    pem = Path(stack.enter_context(TemporaryDirectory())) / "localhost.pem"
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout -"
    name = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    pem.write_text(output_of(*f"openssl req -x509 {key} {name}".split()))
    return pem


def start(stack: ExitStack, argv: Argv, address: str) -> int:
    """Starts a server, and returns its process id."""
    return int(str(serve(stack, argv, address)[-1]))


def h2load(pid: int, url: str, count: int, *flags: object) -> Sample:
    def server_ns() -> int:
        # The id that `clock_getcpuclockid` would give.
        return time.clock_gettime_ns(~pid << 3 | 2)

    before = server_ns()
    text = output_of("h2load", "--requests", count, *flags, url)
    rate = re.search(r"([\d.]+) req/s", text)
    if not rate or f" {count} succeeded" not in text or f" {count} 2xx" not in text:
        raise Failed(f"not every request for {url} succeeded")
    return {"cpu_ns": (server_ns() - before) / count, "per_second": float(rate[1])}


def warmed(take: Callable[[], Sample]) -> Callable[[], Sample]:
    take()
    return take


def routes(scheme: str, bench: Bench) -> None:
    def entry(name: str, protocol: str, request: str, stack: ExitStack) -> Callable[[], Sample]:
        address, (path, count) = free_address(), REQUESTS[request]
        tls = ["--pem", make_pem(stack)] if scheme == "https" else []
        pid = start(stack, bench.command("web", name, "--listen", address, *tls), address)
        flags: list[object] = [*PROTOCOLS[protocol].split()]
        if path == "upload":
            body = Path(stack.enter_context(TemporaryDirectory())) / "body"
            body.write_bytes(os.urandom(LARGE))
            flags += ["--data", body]
        return warmed(partial(h2load, pid, f"{scheme}://{address}/{path}", count, *flags))

    rows = []
    for protocol in PROTOCOLS:
        for request in REQUESTS:
            work = f"{protocol}{' over TLS' * (scheme == 'https')}, {request}"
            entries = {name: partial(entry, name, protocol, request) for name in RUNTIMES}
            samples = bench.interleave(work, entries, rounds=7, slices=4)
            ratio = samples.ratio("ringfence", "tokio", "cpu_ns")
            rows.append([work, *(samples.median(name, "cpu_ns") for name in RUNTIMES), ratio])
            bench.report.target(
                f"axum, {work}, CPU", ratio, 0.8 if work == "HTTP/1.1, `/hello`" else 0.9
            )
    bench.report.table(["CPU per request", "ringfence, ns", "tokio, ns", "× tokio"], rows)


def static(bench: Bench) -> None:
    def entry(name: str, stack: ExitStack) -> Callable[[], Sample]:
        address, config = free_address(), root / "nginx.conf"
        if name == "nginx":
            config.write_text(NGINX_CONFIG.format(address=address))
            argv: Argv = ["nginx", "-e", "stderr", "-p", root, "-c", config]
        else:
            argv = bench.command("web ringfence --listen", address, "--file", root / "file")
        pid = start(stack, argv, address)
        return warmed(partial(h2load, pid, f"http://{address}/file", 300, "--h1", "--clients", 8))

    with TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "file").write_bytes(os.urandom(1024 * 1024))
        entries = {name: partial(entry, name) for name in ("ringfence", "nginx")}
        samples = bench.interleave("static", entries, rounds=5, slices=4)
    bench.cost_table("A 1 MiB file, 8 connections", samples, "nginx")
    ratio = samples.ratio("ringfence", "nginx", "cpu_ns")
    bench.report.target("A 1 MiB file through axum, CPU", ratio, 1.1)


def idle_bytes(bench: Bench, stack: ExitStack, name: str, body: bytes, is_secure: bool) -> float:
    """The growth of resident memory for each connection that brings one request and goes quiet."""
    address, count = free_address(), 100 if bench.quick else 900
    pem = make_pem(stack) if is_secure else None
    argv = bench.command("web --idle-timeout 60s", name, "--listen", address)
    pid = start(stack, [*argv, *(["--pem", pem] if pem else [])], address)
    tls = ssl.create_default_context(cafile=pem) if pem else None
    host, _, port = address.rpartition(":")
    line = "POST /upload" if body else "GET /hello"
    request = f"{line} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body

    def resident_after(connections: int) -> int:
        for _ in range(connections):
            client = socket.create_connection((host, int(port)), timeout=PATIENCE_S)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client = tls.wrap_socket(client, server_hostname="localhost") if tls else client
            stack.enter_context(client).sendall(request)
            if not client.recv(4096).startswith(b"HTTP/1.1 200 "):
                raise Failed(f"`{line}` did not succeed")
        pages = Path(f"/proc/{pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    try:
        # The first connections page in the server's code, which is no cost per connection.
        before = resident_after(50)
        return (resident_after(count) - before) / count
    except OSError as error:
        raise Failed(f"a connection failed: {error}") from None


def idle(bench: Bench) -> None:
    rows = []
    for work, body, is_secure, limit in (
        ("after `/hello`", b"", False, 3_000),
        ("after a 64 KiB upload", bytes(LARGE), False, 3_000),
        ("over TLS, after `/hello`", b"", True, 10_000),
    ):
        costs: dict[str, float] = {}
        for name in RUNTIMES:
            with bench.attempt(name) as stack:
                costs[name] = idle_bytes(bench, stack, name, body, is_secure)
        bench.report.data[work] = costs
        rows.append([work, *map(costs.get, RUNTIMES)])
        bench.report.target(
            f"Idle HTTP/1.1 connection {work}, bytes", costs.get("ringfence"), limit
        )
    bench.report.table(["Resident bytes per connection", *RUNTIMES], rows)
