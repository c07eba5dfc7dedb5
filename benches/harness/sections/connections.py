"""What a connection costs to open and close, and how connections spread over cores."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from ..bench import Bench
from ..process import LOAD_CPU, SERVER_CPU, Child, Sample, free_address, serve

CHURN = {
    "64 B echo": (
        "",
        {"ringfence": "echo --cores 1", "bare ring": "bare echo", "tokio": "on-tokio echo"},
    ),
    "`/hello`": ("--get /hello", {"ringfence": "web ringfence", "tokio": "web tokio"}),
}
SKEW = {
    "ringfence": "web ringfence",
    "ringfence (no moving)": "web ringfence --stay",
    "tokio (work-stealing)": "web tokio",
}


def churn(bench: Bench) -> None:
    def entry(server: str, load: str, stack: ExitStack) -> Callable[[], Sample]:
        address = free_address()
        target = serve(stack, bench.command(server, "--listen", address), address)
        return Child(stack, bench.command(load, *target), LOAD_CPU).ask

    for request, (flags, servers) in CHURN.items():
        for at_once in (1, 64):
            work = f"Connect, {request}, close; {at_once} at a time"
            load = f"load churn --at-once {at_once} {flags}"
            entries = {name: partial(entry, server, load) for name, server in servers.items()}
            samples = bench.interleave(work, entries, rounds=5, slices=8)
            bench.cost_table(work, samples, "tokio")
            bench.report.target(f"{work}, CPU", samples.ratio("ringfence", "tokio", "cpu_ns"), 0.8)


def skew(bench: Bench) -> None:
    cpus = {LOAD_CPU, SERVER_CPU}

    def trial(server: str) -> Sample:
        with ExitStack() as stack:
            address, both = free_address(), ["taskset", "--cpu-list", ",".join(map(str, cpus))]
            target = serve(stack, [*both, *bench.command(server, "--listen", address)], address)
            sample = Child(stack, bench.command("load skew", *target), *cpus).read()
        # A trial in which it never evens out counts as the longest.
        return {key: math.inf if math.isnan(value) else value for key, value in sample.items()}

    def entry(server: str, _: ExitStack) -> Callable[[], Sample]:
        return partial(trial, server)

    entries = {name: partial(entry, server) for name, server in SKEW.items()}
    samples = bench.interleave("skew", entries, rounds=3, slices=1)
    columns = {
        "even_after_ms": "Even after, ms",
        "early_per_second": "Replies in the first second",
        "late_per_second": "In the next",
        "late_share": "The busier core's share of those",
        "late_p99_ms": "Their p99, ms",
    }
    rows = [[name, *(samples.median(name, key) for key in columns)] for name in samples]
    bench.report.table(["8 clients, 1 ms of work a request", *columns.values()], rows)
    even_after = samples.median("ringfence", "even_after_ms")
    bench.report.target("Heavy clients on one of two cores: ms until even", even_after, 1000)
