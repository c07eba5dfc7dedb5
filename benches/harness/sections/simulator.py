"""Ping-pong between two simulated hosts. The job is defined in lab/common/src/ping_pong.rs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from ..bench import Bench
from ..process import SERVER_CPU, Child, Sample

PROGRAMS = {"ringfence": "sim-ringfence", "turmoil": "sim-turmoil"}
ROUND_TRIPS = 16_000


def start(
    bench: Bench, program: str, job: Mapping[str, int], stack: ExitStack
) -> Callable[[], Sample]:
    return partial(Child(stack, bench.command(program), SERVER_CPU).ask, job)


def ping_pong(bench: Bench) -> None:
    rows = []
    for connections, latency in ((1, 1), (1, 0), (16, 1)):
        work = f"Simulated ping-pong, {connections} × 64 B, {latency} ms each way"
        each = ROUND_TRIPS // connections
        job = {"connections": connections, "round_trips": each, "latency_ms": latency}
        entries = {name: partial(start, bench, path, job) for name, path in PROGRAMS.items()}
        samples = bench.interleave(work, entries, rounds=5, slices=3)
        costs = [samples.median(name, "ns") for name in PROGRAMS]
        rows.append([work, *(cost and 1e9 / cost for cost in costs)])
        bench.report.target(work, samples.ratio("ringfence", "turmoil", "ns"), 1)
    bench.report.table(["Messages in a real second", *PROGRAMS], rows)
