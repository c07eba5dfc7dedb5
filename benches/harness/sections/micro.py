"""Microbenchmarks. The jobs are defined in lab/common/src/micro.rs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from .. import charts
from ..bench import Bench
from ..process import SERVER_CPU, Child, Sample

PEERS = ("tokio", "monoio", "compio", "glommio")
PROGRAMS = {name: f"on-{name}" for name in ("ringfence", *PEERS)}
#: For each job, what it does and the limit on its ratio to the best peer.
JOBS = {
    "spawn_join": ("Spawn and join", 1),
    "yield": ("Yield", 1),
    "timeout": ("A timeout that does not fire", 0.7),
    "scope": ("A deadline and three children that yield", 0.8),
}


def start(
    bench: Bench, program: str, job: Mapping[str, object], stack: ExitStack
) -> Callable[[], Sample]:
    child = Child(stack, bench.command(f"{program} micro"), SERVER_CPU)
    child.ask(job)  # Warms the allocator and the caches.
    return partial(child.ask, job)


def tasks(bench: Bench) -> None:
    rows, panels = [], {}
    for kind, (title, limit) in JOBS.items():
        for count, among in ((100, "in 100 tasks"), (1, "in one task")):
            work, job = f"{title}, {among}", {"bench": kind, "tasks": count}
            entries = {name: partial(start, bench, path, job) for name, path in PROGRAMS.items()}
            samples = bench.interleave(work, entries, rounds=5, slices=5)
            medians = {name: samples.median(name, "ns") for name in PROGRAMS}
            allocations = samples.median("ringfence", "allocations")
            rows.append([work, *medians.values(), allocations])
            bench.report.target(work, samples.ratio_to_best("ringfence", PEERS, "ns"), limit)
            if kind == "timeout":
                bench.report.target(f"{work}: allocations", allocations, 0)
            if count == 100:
                panels[f"{title}, ns"] = medians
    bench.report.table(["ns", *PROGRAMS, "ringfence's allocations"], rows)
    charts.bars(bench.charts / "micro.svg", panels)


def stop(bench: Bench) -> None:
    programs = {"bare ring": "bare", **PROGRAMS}
    counts = (1000, 10000)

    def entry(name: str, reads: int) -> str:
        return f"{name} at {reads:,}"

    entries = {
        entry(name, reads): partial(start, bench, program, {"bench": "stop", "reads": reads})
        for name, program in programs.items()
        for reads in counts
    }
    samples = bench.interleave("stop", entries, rounds=4, slices=3)
    rows = []
    for name in programs:
        few, many = (entry(name, reads) for reads in counts)
        to_bare = samples.ratio(many, entry("bare ring", counts[1]), "ns")
        to_few = samples.ratio(many, few, "ns")
        rows.append([name, samples.median(few, "ns"), samples.median(many, "ns"), to_bare, to_few])
        if name == "ringfence":
            bench.report.target("Stop 10,000 parked reads", to_bare, 1.25)
            bench.report.target("Stop 10,000 parked reads, per read", to_few, 1.5)
    header = ["ns per read", "1,000 reads", "10,000 reads", "× bare ring", "× its own at 1,000"]
    bench.report.table(header, rows)
