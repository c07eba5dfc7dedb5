"""Work that crosses cores: bare requests, and the `cache` example beside Redis."""

import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from .. import stores
from ..bench import Bench
from ..process import CPUS, LOAD_CPU, SERVER_CPU, Child, Failed, Sample, free_address, serve

BOTH = (LOAD_CPU, SERVER_CPU)
CACHES = {"cache, 1 core": BOTH[1:], "cache, 2 cores": BOTH, "redis-server": BOTH[1:]}


def requests(bench: Bench) -> None:
    def entry(side: str, job: Mapping[str, int], stack: ExitStack) -> Callable[[], Sample]:
        child = Child(stack, bench.command(f"cores-{side}"), *CPUS)
        child.ask(job)
        return partial(child.ask, job)

    for tasks, repeats in ((64, 1000), (1, 1000)):
        work, job = (
            f"A request to another core, {tasks} at once",
            {"tasks": tasks, "repeats": repeats},
        )
        entries = {side: partial(entry, side, job) for side in ("ringfence", "tokio")}
        samples = bench.interleave(work, entries, rounds=7, slices=8)
        bench.cost_table(work, samples, "tokio")
        if tasks > 1:
            bench.report.target(f"{work}, CPU", samples.ratio("ringfence", "tokio", "cpu_ns"), 0.5)


def cpu_ns(pid: int) -> int:
    """Of all the process's threads. The clock's id is what clock_getcpuclockid(3) gives."""
    return time.clock_gettime_ns(~pid << 3 | 2)


def set_and_get(address: str, pid: int, depth: int, count: int) -> Sample:
    load = f"taskset -c {LOAD_CPU} redis-benchmark -u redis://{address} -q -t set,get -c 50"
    load += f" -r 10000 -d 64 -P {depth} -n {count}"
    start, before = time.monotonic(), cpu_ns(pid)
    if subprocess.run(load.split(), capture_output=True, timeout=60).returncode:
        raise Failed("`redis-benchmark` failed")
    cpu, seconds = cpu_ns(pid) - before, time.monotonic() - start
    return {"cpu_ns": cpu / (2 * count), "per_second": 2 * count / seconds}


def cache(bench: Bench) -> None:
    def entry(name: str, depth: int, count: int, stack: ExitStack) -> Callable[[], Sample]:
        address, cpus = free_address(), CACHES[name]
        is_redis = name == "redis-server"
        ours = partial(bench.command, "cache --listen", address, "--cores", len(cpus))
        command = stores.redis_command(address) if is_redis else ours()
        *_, pid = serve(stack, ["taskset", "-c", ",".join(map(str, cpus)), *command], address)
        assert isinstance(pid, int)
        set_and_get(address, pid, 16, 50_000)  # Stores the keys.
        return partial(set_and_get, address, pid, depth, count)

    for depth, count, limit in ((1, 10_000, 0.7), (16, 100_000, 0.5)):
        work = f"SET and GET of 64 B, 50 connections, pipeline {depth}"
        entries = {name: partial(entry, name, depth, count) for name in CACHES}
        samples = bench.interleave(work, entries, rounds=5, slices=3)
        bench.cost_table(work, samples, "redis-server")
        for name, most in (("cache, 1 core", limit), ("cache, 2 cores", 1)):
            ratio = samples.ratio(name, "redis-server", "cpu_ns")
            bench.report.target(f"{name}, pipeline {depth}, CPU", ratio, most)
