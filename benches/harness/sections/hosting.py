"""What it costs to host tokio on a core."""

import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from .. import stores
from ..bench import Bench
from ..process import SERVER_CPU, Child, Sample, free_address, serve
from .echo import cpu_table

SIDES = ("ringfence", "tokio")
ONE_ORDER = "insert into orders (item, quantity) values ('tea', 2)"


def run(bench: Bench) -> None:
    with bench.attempt("Postgres and Redis") as stack:
        postgres, redis = stores.postgres(stack), stores.redis(stack)
        calls(bench, "A Postgres query", postgres)
        calls(bench, "A Redis call", redis)
        orders(bench, postgres, redis)
    idle_guest(bench)


def calls(bench: Bench, title: str, url: str) -> None:
    def entry(side: str, job: Mapping[str, int], stack: ExitStack) -> Callable[[], Sample]:
        child = Child(stack, bench.command("guest calls", side, url), SERVER_CPU)
        child.ask(job)  # Connects.
        return partial(child.ask, job)

    for connections, repeats, limit in ((16, 50, 1), (1, 400, 1.15)):
        work, job = f"{title}, {connections} at once", {"tasks": connections, "repeats": repeats}
        entries = {side: partial(entry, side, job) for side in SIDES}
        samples = bench.interleave(work, entries, rounds=5, slices=10)
        bench.cost_table(work, samples, "tokio")
        bench.report.target(f"{work}, CPU", samples.ratio(*SIDES, "cpu_ns"), limit)


def orders(bench: Bench, postgres: str, redis: str) -> None:
    def start(side: str, stack: ExitStack) -> list[object]:
        address = free_address()
        flags = ["--postgres", postgres, "--redis", redis, "--idle-timeout", "60s"]
        return serve(stack, bench.command(f"orders-{side} --listen", address, *flags), address)

    def entry(side: str, path: str, stack: ExitStack) -> Callable[[], Sample]:
        flags = ["--connections", 32, "--get", path, "--slice", "50ms", "--share-core"]
        return bench.closed_loop(stack, *start(side, stack), *flags).ask

    with ExitStack() as stack:
        start("ringfence", stack)  # Makes the table.
    subprocess.run(["psql", "-Xq", postgres, "-c", ONE_ORDER], check=True)
    for path, source in (("/orders/1", "Redis"), ("/report", "Postgres")):
        work = f"`orders`, a reply from {source}"
        entries = {side: partial(entry, side, path) for side in SIDES}
        samples = bench.interleave(work, entries, rounds=5, slices=10)
        cpu_table(bench, samples, "tokio", work)
        bench.report.target(f"{work}, CPU", samples.ratio(*SIDES, "cpu_ns"), 0.9)


def idle_guest(bench: Bench) -> None:
    def entry(line: str, stack: ExitStack) -> Callable[[], Sample]:
        address = free_address()
        target = serve(stack, bench.command(line, "--listen", address), address)
        return bench.closed_loop(stack, *target, "--connections", 256).ask

    work = "Echo, 64 B × 256, beside an idle tokio"
    entries = {
        "hosting": partial(entry, "guest echo --tokio"),
        "alone": partial(entry, "guest echo"),
    }
    samples = bench.interleave(work, entries, rounds=9, slices=14)
    cpu_table(bench, samples, "alone", work)
    bench.report.target(f"{work}, CPU", samples.ratio("hosting", "alone", "cpu_ns"), 1.03)
