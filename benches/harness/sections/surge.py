"""An HTTP service whose load surges past its capacity, at each kind of bottleneck."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

from ..bench import Bench
from ..process import LOAD_CPU, Child, Sample, free_address, serve

RINGFENCE = "ringfence, defaults"
SERVICES = {
    RINGFENCE: "surge ringfence",
    "tokio, work-stealing": "surge tokio",
    # Half of what can be answered within the clients' patience.
    "tokio, limit of 50": "surge tokio --limit 50",
}
FIGURES = {
    "Useful replies, % of capacity": ("useful", 100),
    "The same, counting the first 2 s": ("useful_from_start", 100),
    "p99 of useful replies, ms": ("p99_ns", 1e-6),
    "Failed before, or from 2 s after": ("failed_when_calm", 1),
}


def section(*routes: str) -> Callable[[Bench], None]:
    def run(bench: Bench) -> None:
        for route in routes:
            loads = (3.0,) if bench.quick else (1.2, 10.0)
            report(bench, route, loads, measure(bench, route, loads))

    return run


def measure(bench: Bench, route: str, loads: Sequence[float]) -> dict[str, dict[float, Sample]]:
    samples: dict[str, dict[float, Sample]] = {name: {} for name in SERVICES}
    for load, (name, line) in product(loads, SERVICES.items()):
        with bench.attempt(name) as stack:
            address, backend = free_address(), ["--backend", free_address()]
            target = serve(stack, bench.command(line, "--listen", address, *backend), address)
            flags = [*target, *backend, "--path", route, "--load", load, "--duration", "2s"]
            samples[name][load] = Child(stack, bench.command("load surge", *flags), LOAD_CPU).read()
    bench.report.data[route] = samples
    return samples


def report(
    bench: Bench, route: str, loads: Sequence[float], samples: Mapping[str, Mapping[float, Sample]]
) -> None:
    rows = [
        [name, f"{load:g}×", *(sample[key] * scale for key, scale in FIGURES.values())]
        for name, by_load in samples.items()
        for load, sample in by_load.items()
    ]
    bench.report.table([f"`{route}`", "Load", *FIGURES], rows)
    ours = [samples[RINGFENCE].get(load) for load in loads]
    for load, sample in zip(loads, ours, strict=True):
        lost = round(100 - 100 * sample["useful"], 1) if sample else None
        bench.report.target(f"`{route}` at {load:g}×: % of capacity lost", lost, 10)
