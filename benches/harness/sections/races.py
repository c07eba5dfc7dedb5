"""Timeouts raced against I/O."""

from .. import charts
from ..bench import Bench
from ..process import CPUS, Child

ENTRIES = {
    "ringfence, `timeout`": "on-ringfence race",
    "tokio, `timeout`": "on-tokio race",
    "monoio, `timeout`": "on-monoio race",
    "monoio, `Canceller`": "on-monoio race-cancel",
    "compio, `timeout`": "on-compio race",
    "compio, `CancelToken`": "on-compio race-cancel",
    "glommio, `timeout`": "on-glommio race",
}
SOAK_COUNTS = {
    "races": "Races",
    "timeout_won": "Won by the timeout",
    "io_won": "Won by the I/O",
    "io_won_late": "Won by the I/O, and delivered after the deadline",
    "bytes_sent": "Bytes sent",
    "connections_made": "Connections made",
}
SOAK_LOSSES = {
    "bytes_lost": "Bytes lost",
    "bytes_out_of_order": "Bytes out of order",
    "connections_lost": "Connections lost",
    "descriptors_leaked": "Descriptors leaked",
}


def losses(bench: Bench) -> None:
    events = 300 if bench.quick else 3000
    rows = []
    for name, line in ENTRIES.items():
        with bench.attempt(name) as stack:
            # Both mostly sleep, so they run side by side.
            children = [
                Child(stack, bench.command(line, operation, "--events", events), *CPUS)
                for operation in ("read", "accept")
            ]
            reads, accepts = (child.read() for child in children)
            bench.report.data[name] = {"reads": reads, "accepts": accepts}
            lost = [reads["lost"], accepts["lost"], accepts["leaked"]]
            rows.append([name, *lost, reads["timeouts"], accepts["timeouts"]])
    bench.report.say(f"{events:,} messages of 8 bytes and {events:,} connections, against 1 ms.")
    header = ["", "Bytes lost", "Connections lost", "Descriptors leaked"]
    bench.report.table([*header, "Reads timed out", "Accepts timed out"], rows)


def soak(bench: Bench) -> None:
    with bench.attempt("ringfence") as stack:
        argv = bench.command("on-ringfence soak --races", 200_000 if bench.quick else 10_000_000)
        child = Child(stack, argv, *CPUS, env={"RINGFENCE_DRIVER": "io-uring"})
        memory: dict[float, float] = {}
        while "resident_bytes" in (sample := child.read()):
            memory[sample["races"] / 1e6] = sample["resident_bytes"] / 1024
        bench.report.data.update({"totals": sample, "KiB by millions of races": memory})

        first, *_, last = memory.values()
        rows = [[title, sample[key]] for key, title in (SOAK_COUNTS | SOAK_LOSSES).items()]
        rows.append(["Resident KiB after a twentieth of the races", first])
        rows.append(["Resident KiB after all of them", last])
        bench.report.table(["", "Count"], rows)
        for key, title in SOAK_LOSSES.items():
            bench.report.target(f"Soak: {title.lower()}", abs(sample[key]), 0)
        panel = charts.Panel("Resident memory, KiB", "millions of races", {"ringfence": memory})
        charts.lines(bench.charts / "soak.svg", [panel])
