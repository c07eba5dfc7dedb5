"""A fan-out service offered more than its backend can serve."""

from itertools import product

from .. import charts
from ..bench import Bench
from ..process import LOAD_CPU, Child, Sample, free_address, serve

STYLES = {
    "ringfence": "on-ringfence fan-out",
    "tokio, common": "on-tokio fan-out common",
    "tokio, careful": "on-tokio fan-out careful",
}
#: As many requests as the backend finishes well within the deadline.
LIMIT = 30
SERVICES = STYLES | {
    f"{name} (limit {LIMIT})": f"{line} --limit {LIMIT}" for name, line in STYLES.items()
}
#: For each figure, its key in a sample and its scale.
FIGURES = {
    "Useful replies per second": ("useful_per_second", 1),
    "p99 of useful replies, ms": ("p99_ns", 1e-6),
    "Backend work after the deadline, %": ("wasted", 100),
    "Open descriptors": ("descriptors", 1),
    "Resident memory, MiB": ("resident_bytes", 2**-20),
    "Service CPU per offered request, µs": ("cpu_ns", 1e-3),
}


def run(bench: Bench) -> None:
    loads = (0.5, 3) if bench.quick else (0.5, 0.9, 1.2, 2, 3)
    duration = "300ms" if bench.quick else "1600ms"
    samples: dict[str, dict[float, Sample]] = {name: {} for name in SERVICES}
    for load, (name, line) in product(loads, SERVICES.items()):
        with bench.attempt(name) as stack:
            address, backend = free_address(), ["--backend", free_address()]
            target = serve(stack, bench.command(line, "--listen", address, *backend), address)
            flags = [*target, *backend, "--load", load, "--duration", duration]
            child = Child(stack, bench.command("load overload", *flags), LOAD_CPU)
            samples[name][load] = child.read()
    bench.report.data.update(samples)

    panels = []
    for title, (key, scale) in FIGURES.items():
        series = {
            name: {load: sample[key] * scale for load, sample in by_load.items()}
            for name, by_load in samples.items()
        }
        rows = [[name, *map(points.get, loads)] for name, points in series.items()]
        bench.report.table([title, *(f"{load}× capacity" for load in loads)], rows)
        panels.append(charts.Panel(title, "offered load, × capacity", series))
    charts.lines(bench.charts / "fan-out.svg", panels)
