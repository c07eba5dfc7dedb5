"""Echo servers, judged from outside."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from .. import charts
from ..bench import Bench
from ..process import LOAD_CPU, Child, Failed, Sample, free_address, serve
from ..samples import Samples

EPOLL, SPIN, MULTISHOT = "ringfence (epoll)", "ringfence (spin)", "compio (multishot)"
ADMIN = "ringfence (--admin)"
SERVERS = {
    "floor": "bare echo",
    "ringfence": "echo --cores 1",
    EPOLL: "echo --cores 1 --driver epoll",
    SPIN: "echo --cores 1 --spin 50us",
    ADMIN: "echo --cores 1 --admin 127.0.0.1:0",
    "tokio": "on-tokio echo",
    "monoio": "on-monoio echo",
    "compio": "on-compio echo",
    MULTISHOT: "on-compio echo-multishot --buffers {buffers}",
    "glommio": "on-glommio echo",
}
PEERS = ("tokio", "monoio", "compio", MULTISHOT, "glommio")


def start(
    bench: Bench, stack: ExitStack, name: str, busy: int, idle_timeout: str = "5s"
) -> list[object]:
    """Starts a server for `busy` connections with a request in flight at once."""
    address = free_address()
    line = SERVERS[name].format(buffers=max(512, 2 << (busy - 1).bit_length()))
    command = bench.command(line, "--listen", address, "--idle-timeout", idle_timeout)
    return serve(stack, command, address)


def compare(
    bench: Bench, names: Iterable[str], size: int, connections: int, rounds: int, slices: int
) -> Samples:
    # A slice must be several round trips long on every connection.
    flags = ["--size", size, "--connections", connections]
    flags += ["--slice", "50ms" if connections > 256 else "20ms"]

    def entry(name: str, stack: ExitStack) -> Callable[[], Sample]:
        return bench.closed_loop(stack, *start(bench, stack, name, connections), *flags).ask

    entries = {name: partial(entry, name) for name in names}
    return bench.interleave(f"echo {size:,} B × {connections:,}", entries, rounds, slices)


def cpu_table(bench: Bench, samples: Samples, base: str, title: str = "") -> None:
    header = [title, "CPU per request, ns", f"× {base}", "Requests/s", "p50, ns", "p99, ns"]
    rows = [
        [name, samples.median(name, "cpu_ns"), samples.ratio(name, base, "cpu_ns")]
        + [samples.median(name, key) for key in ("per_second", "p50_ns", "p99_ns")]
        for name in samples
    ]
    bench.report.table(header, rows)


def headline(bench: Bench) -> None:
    samples = compare(bench, ("floor", "ringfence", EPOLL, *PEERS), 64, 256, rounds=9, slices=14)
    cpu_table(bench, samples, "floor")
    for base, limit in {"floor": 1.05, "tokio": 0.92, "monoio": 0.9, "compio": 0.8}.items():
        ratio = samples.ratio("ringfence", base, "cpu_ns")
        bench.report.target(f"Echo, 64 B × 256, CPU beside {base}", ratio, limit)
    bench.report.target(
        "Echo on epoll, 64 B × 256, CPU", samples.ratio(EPOLL, "tokio", "cpu_ns"), 1.1
    )
    ratios = {name: samples.ratio(name, "floor", "cpu_ns") for name in samples}
    title = "Server CPU per request, as a multiple of the floor (64 B × 256 connections)"
    values = {name: ratio.value for name, ratio in ratios.items() if ratio}
    charts.bars(bench.charts / "echo.svg", {title: values}, "{:.2f}")


def observed(bench: Bench) -> None:
    samples = compare(bench, ("ringfence", ADMIN), 64, 256, rounds=15, slices=14)
    cpu_table(bench, samples, "ringfence")


def sizes(bench: Bench) -> None:
    names = ("ringfence", *PEERS)
    rows, panels = [], []
    for connections in (32, 256, 1000):
        series: dict[str, dict[float, float]] = {name: {} for name in names}
        for size in (64, 1024, 16384):
            samples = compare(bench, names, size, connections, 3, 4 if connections > 256 else 8)
            work = f"{size:,} B × {connections:,}"
            ratios = {name: samples.ratio(name, "tokio", "cpu_ns") for name in names}
            others = [ratio for name, ratio in ratios.items() if name != "tokio"]
            rows.append([work, samples.median("tokio", "cpu_ns"), *others])
            best = samples.ratio_to_best("ringfence", PEERS, "cpu_ns")
            bench.report.target(f"Echo, {work}, CPU beside the best peer", best, 1)
            for name, ratio in ratios.items():
                if ratio:
                    series[name][size] = ratio.value
        title = f"CPU × tokio, {connections:,} connections"
        panels.append(charts.Panel(title, "bytes per message", series, log_x=True))
    columns = [f"{name}, × tokio" for name in names if name != "tokio"]
    bench.report.table(["CPU per request", "tokio, ns", *columns], rows)
    charts.lines(bench.charts / "sizes.svg", panels)


def latency(bench: Bench) -> None:
    samples = compare(bench, ("floor", "ringfence", SPIN, *PEERS), 64, 1, rounds=5, slices=10)
    rows = [
        [name, samples.median(name, "p50_ns"), samples.ratio(name, "tokio", "p50_ns")]
        + [samples.median(name, key) for key in ("p99_ns", "cpu_ns")]
        for name in samples
    ]
    bench.report.table(["", "p50, ns", "× tokio", "p99, ns", "CPU per request, ns"], rows)
    for name, work, limit in (("ringfence", "", 1.05), (SPIN, ", spinning 50 µs", 0.5)):
        ratio = samples.ratio(name, "tokio", "p50_ns")
        bench.report.target(f"Echo, one connection, median latency{work}", ratio, limit)


def syscalls(bench: Bench) -> None:
    counts: dict[str, float] = {}
    for name in ("floor", "ringfence", EPOLL, *PEERS):
        with bench.attempt(name) as stack:
            target = start(bench, stack, name, 256)
            length = "50ms" if bench.quick else "500ms"
            load = bench.closed_loop(stack, *target, "--connections", 256, "--slice", length)
            # perf counts for as long as `cat` runs, and its echo shows that counting has begun.
            command = "perf stat -x, --log-fd 1 -e raw_syscalls:sys_enter -p".split()
            perf = Child(stack, [*command, target[-1], "--", "cat"], LOAD_CPU)
            perf.ask({})
            requests = load.ask()["requests"]
            perf.input.close()
            count = perf.line().partition(",")[0]
            if not count.isdigit():
                raise Failed(f"perf answered {count!r}; it needs the right to read tracepoints")
            counts[name] = int(count) / requests
    bench.report.data["per request"] = counts
    bench.report.table(["64 B × 256", "System calls per request"], counts.items())
    bench.report.target("System calls per request, 256 connections", counts.get("ringfence"), 0.2)


def idle(bench: Bench) -> None:
    connections = 9000
    costs: dict[str, float] = {}
    for name in ("floor", "ringfence", EPOLL, *PEERS):
        with bench.attempt(name) as stack:
            target = start(bench, stack, name, busy=1, idle_timeout="60s")
            load = bench.command("load idle --size 16384 --connections", connections, *target)
            costs[name] = Child(stack, load, LOAD_CPU).read()["bytes_per_connection"]
    bench.report.data["bytes per connection"] = costs
    title = f"Resident bytes per idle connection, {connections:,} that each echoed 16 KiB"
    bench.report.table(["", title], costs.items())
    bench.report.target(title, costs.get("ringfence"), 1200)
    charts.bars(bench.charts / "idle.svg", {title: costs})
