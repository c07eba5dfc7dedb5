"""The memory that a process keeps after a burst."""

import re
import time
from pathlib import Path

from ..bench import Bench
from ..process import LOAD_CPU, SERVER_CPU, Child, free_address, serve

WAIT_S = 10


def mebibytes(pid: object, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def run(bench: Bench) -> None:
    with bench.attempt("bursts") as stack:
        # For each: the process, when its burst ended, and the limit.
        bursts: dict[str, tuple[object, float, int]] = {}
        for where, flag in (("the main thread", ""), ("a core's thread", "cores")):
            child = Child(stack, bench.command(f"burst-ringfence {flag}"), SERVER_CPU)
            child.read()
            bursts[f"A million tasks on {where}"] = (child.process.pid, time.monotonic(), 32)

        address = free_address()
        command = bench.command("echo --idle-timeout 60s --listen", address)
        target = serve(stack, command, address)
        load = bench.command("load idle --size 16384 --connections 9000", *target)
        Child(stack, load, LOAD_CPU).read()
        bursts["9,000 connections to `echo`"] = (target[-1], time.monotonic(), 12)

        rows = []
        for work, (pid, ended, limit) in bursts.items():
            time.sleep(max(0, ended + WAIT_S - time.monotonic()))
            kept = mebibytes(pid, "VmRSS")
            rows.append([work, mebibytes(pid, "VmHWM"), kept])
            bench.report.target(f"{work}: MiB kept after {WAIT_S} s", kept, limit)
        bench.report.table(["Resident MiB", "At the peak", f"{WAIT_S} s later"], rows)
