"""The `proxy` and `gateway` examples beside the usual choices."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from tempfile import NamedTemporaryFile

from ..bench import Bench
from ..process import LOAD_CPU, Argv, Sample, free_address, serve
from .echo import cpu_table

HAPROXY_OPTIONS = {
    "HAProxy": "",
    "HAProxy (splice)": "option splice-request\n    option splice-response",
}
HAPROXY_CONFIG = """
global
    nbthread 1
    maxconn 1000
listen relay
    mode tcp
    bind {address}
    timeout connect 5s
    timeout client 5s
    timeout server 5s
    {options}
    server echo {upstream}
"""


def proxy_command(bench: Bench, stack: ExitStack, name: str, address: str, upstream: str) -> Argv:
    if name == "ringfence":
        line = "proxy --cores 1 --idle-timeout 5s"
        return bench.command(line, "--listen", address, "--upstream", upstream)
    config = stack.enter_context(NamedTemporaryFile("w", suffix=".cfg"))
    options = HAPROXY_OPTIONS[name]
    config.write(HAPROXY_CONFIG.format(address=address, upstream=upstream, options=options))
    config.flush()
    return ["haproxy", "-db", "-f", config.name]


def proxy(bench: Bench) -> None:
    def entry(name: str, size: int, connections: int, stack: ExitStack) -> Callable[[], Sample]:
        upstream = free_address()
        serve(stack, bench.command("bare echo --listen", upstream), upstream, LOAD_CPU)
        address = free_address()
        target = serve(stack, proxy_command(bench, stack, name, address, upstream), address)
        flags = ["--size", size, "--connections", connections, "--slice", "30ms", "--share-core"]
        return bench.closed_loop(stack, *target, *flags).ask

    workloads = (("64 B × 256", 64, 256, 0.8), ("256 KiB × 8", 256 * 1024, 8, 1))
    for work, size, connections, limit in workloads:
        names = ("ringfence", *HAPROXY_OPTIONS)
        entries = {name: partial(entry, name, size, connections) for name in names}
        samples = bench.interleave(f"proxy {work}", entries, rounds=7, slices=10)
        cpu_table(bench, samples, "HAProxy", work)
        best = samples.ratio_to_best("ringfence", HAPROXY_OPTIONS, "cpu_ns")
        bench.report.target(f"Proxy, {work}, CPU", best, limit)


def hello(bench: Bench) -> None:
    def entry(line: str, stack: ExitStack) -> Callable[[], Sample]:
        address = free_address()
        command = bench.command(line, "--listen", address, "--idle-timeout", "5s")
        target = serve(stack, command, address)
        return bench.closed_loop(stack, *target, "--connections", 256, "--get", "/hello").ask

    entries = {
        "ringfence": partial(entry, "gateway --cores 1"),
        "tokio": partial(entry, "on-tokio hello"),
    }
    samples = bench.interleave("hello", entries, rounds=9, slices=14)
    cpu_table(bench, samples, "tokio", "256 connections")
    bench.report.target("axum `/hello`, CPU", samples.ratio("ringfence", "tokio", "cpu_ns"), 0.8)
