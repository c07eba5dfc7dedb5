"""UDP echo servers, judged from outside."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from ..bench import Bench
from ..process import LOAD_CPU, Child, Sample, free_address, serve


@dataclass(frozen=True)
class Way:
    #: The peer's name, and its way in `udp-peers`.
    peer: tuple[str, str]
    #: For each of ringfence's entries, its flags. The target is for the first.
    ours: dict[str, str]
    limit: float
    load_flags: str = ""


WAYS = {
    "one datagram a call": Way(
        ("tokio", "tokio"),
        {
            "ringfence (ahead)": "--receive-ahead",
            "ringfence (ahead, no GRO)": "--receive-ahead --no-gro",
            "ringfence": "",
        },
        0.8,
    ),
    "in batches": Way(("bare loop", "batches"), {"ringfence": "--batches --no-gso"}, 1.05),
    "with GSO": Way(("bare loop", "gso"), {"ringfence": "--batches"}, 1.1),
    "with GSO and GRO": Way(
        ("bare loop", "gso-gro"), {"ringfence": "--batches --receive-ahead"}, 1.1, "--gro"
    ),
}


def run(bench: Bench) -> None:
    def entry(server: str, load: str, stack: ExitStack) -> Callable[[], Sample]:
        address = free_address()
        target = serve(stack, bench.command(server.format(address)), address, protocol="udp")
        child = Child(stack, bench.command(load, *target), LOAD_CPU)
        child.read()
        return child.ask

    for size in (64, 1200):
        for title, way in WAYS.items():
            work, (peer, its_way) = f"UDP echo, {size:,} B, {title}", way.peer
            servers = {name: f"udp-ringfence {{}} {flags}" for name, flags in way.ours.items()}
            servers[peer] = f"udp-peers {its_way} {{}} {size}"
            load = f"load udp --size {size} {way.load_flags}"
            entries = {name: partial(entry, server, load) for name, server in servers.items()}
            samples = bench.interleave(work, entries, rounds=7, slices=8)
            bench.cost_table(work, samples, peer)
            first = next(iter(way.ours))
            bench.report.target(f"{work}, CPU", samples.ratio(first, peer, "cpu_ns"), way.limit)
