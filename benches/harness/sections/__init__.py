"""The sections of a run, in order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..bench import Bench
from . import (
    bursts,
    connections,
    cores,
    echo,
    fan_out,
    files,
    growth,
    hosting,
    micro,
    races,
    services,
    simulator,
    surge,
    udp,
    web,
)


@dataclass(frozen=True)
class Section:
    summary: str
    run: Callable[[Bench], None]
    programs: tuple[str, ...]
    default: bool = True


PEERS = ("on-tokio", "on-monoio", "on-compio", "on-glommio")
ECHO = ("load", "echo", "bare", *PEERS)
FILES = ("files-ringfence", "files-plain")
RUNTIMES = ("on-ringfence", *PEERS)
SURGE = ("load", "surge")

SECTIONS = {
    "echo": Section("Echo, 64 B × 256 connections", echo.headline, ECHO),
    "sizes": Section("Echo at other sizes and connection counts", echo.sizes, ECHO),
    "latency": Section("Echo latency on one connection", echo.latency, ECHO),
    "syscalls": Section("System calls per echo", echo.syscalls, ECHO),
    "idle": Section("Memory per idle connection", echo.idle, ECHO),
    "observed": Section("Echo with histograms and stall detector", echo.observed, ("load", "echo")),
    "proxy": Section("TCP proxy beside HAProxy", services.proxy, ("load", "bare", "proxy")),
    "http": Section("axum over HTTP/1.1 and HTTP/2", partial(web.routes, "http"), ("web",)),
    "https": Section("axum over TLS", partial(web.routes, "https"), ("web",)),
    "static": Section("A file over HTTP beside nginx", web.static, ("web",)),
    "http-idle": Section("Memory per idle HTTP/1.1 connection", web.idle, ("web",)),
    "churn": Section(
        "Short connections", connections.churn, ("load", "echo", "bare", "on-tokio", "web")
    ),
    "skew": Section("Heavy clients on one of two cores", connections.skew, ("load", "web")),
    "hello": Section("axum `/hello`", services.hello, ("load", "on-tokio", "gateway")),
    "udp": Section("UDP echo", udp.run, ("load", "udp-ringfence", "udp-peers")),
    "reads": Section("File reads, cached and not", files.reads, FILES),
    "appends": Section("Durable appends", files.appends, FILES),
    "micro": Section("Spawn, yield, timeout and scope", micro.tasks, RUNTIMES),
    "stop": Section("Stopping parked reads", micro.stop, ("bare", *RUNTIMES)),
    "races": Section("What is lost when a timeout races with I/O", races.losses, RUNTIMES),
    "fan-out": Section(
        "A fan-out service under overload", fan_out.run, ("load", "on-tokio", "on-ringfence")
    ),
    "overload": Section(
        "A surge at a semaphore or a backend", surge.section("/semaphore", "/backend"), SURGE
    ),
    "overload-cpu": Section(
        "A surge at the service's own CPU",
        surge.section("/cpu", "/cpu-yielding", "/cpu-later"),
        SURGE,
    ),
    "simulator": Section(
        "Simulated ping-pong beside turmoil", simulator.ping_pong, ("sim-ringfence", "sim-turmoil")
    ),
    "growth": Section("How cost grows", growth.run, ("on-ringfence",)),
    "bursts": Section("Memory after a burst", bursts.run, ("load", "echo", "burst-ringfence")),
    "cores": Section("Requests between cores", cores.requests, ("cores-ringfence", "cores-tokio")),
    "cache": Section("`cache` beside Redis", cores.cache, ("cache",)),
    "hosting": Section(
        "A hosted tokio", hosting.run, ("load", "guest", "orders-ringfence", "orders-tokio")
    ),
    "soak": Section("Ten million timeout races", races.soak, ("on-ringfence",), default=False),
}
