"""How ringfence's costs grow with size."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from .. import charts
from ..bench import Bench
from ..process import CPUS, SERVER_CPU, Child, Sample


@dataclass(frozen=True)
class Work:
    title: str
    counted: str
    sizes: tuple[int, ...]
    #: The keys of a sample, with their units.
    figures: dict[str, str]


CHILDREN = (10_000, 100_000, 1_000_000)
PER_CHILD = {"ns": "CPU ns each", "bytes": "peak bytes each"}
#: By the names that `on-ringfence growth` takes.
WORKS = {
    "tasks": Work("Tasks that yield once", "tasks", CHILDREN, PER_CHILD),
    "timers": Work("Timers that fire", "timers", CHILDREN, PER_CHILD),
    "cancel": Work("Timers that are cancelled", "timers", CHILDREN, PER_CHILD),
    "wake": Work("One wake among idle siblings", "siblings", (10, 1000, 100_000), {"ns": "ns"}),
    "depth": Work("One wake beneath nested scopes", "scopes", (1, 10, 100), {"ns": "ns a level"}),
    "cores": Work("Scopes of three children", "cores", (1, 2), {"ns": "wall ns each"}),
}


def run(bench: Bench) -> None:
    def sample(name: str, size: int) -> Sample:
        cpus = CPUS if name == "cores" else [SERVER_CPU]
        with ExitStack() as stack:
            return Child(stack, bench.command("on-ringfence growth", name, size), *cpus).read()

    def entry(name: str, size: int, _: ExitStack) -> Callable[[], Sample]:
        return partial(sample, name, size)

    panels = []
    for name, work in WORKS.items():
        sizes = {f"{work.counted}: {size:,}": size for size in work.sizes}
        entries = {label: partial(entry, name, size) for label, size in sizes.items()}
        samples = bench.interleave(name, entries, rounds=5, slices=1)
        first, *_, last = sizes
        rows = []
        for key, unit in work.figures.items():
            medians = {size: samples.median(label, key) for label, size in sizes.items()}
            rows.append([unit, *medians.values(), samples.ratio(last, first, key)])
            points: dict[float, float] = {x: y for x, y in medians.items() if y is not None}
            title = f"{work.title}\n{unit}"
            panels.append(charts.Panel(title, work.counted, {"ringfence": points}, log_x=True))
        bench.report.table([work.title, *sizes, "Last ÷ first"], rows)
    charts.lines(bench.charts / "growth.svg", panels)
