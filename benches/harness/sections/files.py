"""Reads and durable appends. The jobs are defined in lab/common/src/files.rs."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ..bench import Bench, Start
from ..build import TARGET
from ..process import SERVER_CPU, Child, Failed, Sample

BLOCK, BLOCKS = 4096, 65_536
OURS, PLAIN = "files-ringfence", "files-plain"


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def job(
    bench: Bench,
    path: Path,
    operations: int,
    program: str,
    work: str,
    depth: int = 1,
    before: Callable[[Path], None] = lambda _: None,
    driver: str = "io-uring",
) -> Start:
    def start(stack: ExitStack) -> Callable[[], Sample]:
        child = Child(stack, bench.command(program), SERVER_CPU, env={"RINGFENCE_DRIVER": driver})

        def sample() -> Sample:
            before(path)
            fields = {"work": work, "path": str(path), "operations": operations, "depth": depth}
            return child.ask(fields)

        sample()  # Starts the threads, and warms the allocator.
        return sample

    return start


def fio(path: Path, *flags: str) -> Start:
    """At depth 32, submitting and reaping in batches. Its own count of CPU leaves out its start."""
    command = """fio --name=job --thread --ioengine=io_uring --registerfiles --bs=4k
        --rw=randread --norandommap --invalidate=0 --gtod_reduce=1 --time_based --runtime=150ms
        --iodepth=32 --iodepth_batch=32 --iodepth_batch_complete_max=32 --output-format=json"""

    def sample() -> Sample:
        argv = [*command.split(), f"--filename={path}", *flags]
        with ExitStack() as stack:
            child = Child(stack, argv, SERVER_CPU)
            output = child.line() + child.output.read().decode()
            if status := child.process.wait():
                raise Failed(f"`fio` ended with status {status}")
        (result,) = json.loads(output)["jobs"]
        cpu_ns = (result["usr_cpu"] + result["sys_cpu"]) / 100 * result["job_runtime"] * 1e6
        return {
            "cpu_ns": cpu_ns / result["read"]["total_ios"],
            "per_second": result["read"]["iops"],
        }

    return lambda _: sample


def compare(bench: Bench, work: str, entries: dict[str, Start], limit: float, slices: int) -> None:
    """The target is for the first entry, beside the last."""
    first, *_, base = entries
    samples = bench.interleave(work, entries, rounds=5, slices=slices)
    bench.cost_table(work, samples, base)
    bench.report.target(f"{work}, CPU", samples.ratio(first, base, "cpu_ns"), limit)


def reads(bench: Bench) -> None:
    # Not in /tmp, which may have no disk.
    with TemporaryDirectory(dir=TARGET) as directory:
        path = Path(directory, "data")
        with path.open("wb") as file:
            for offset in range(0, BLOCKS * BLOCK, BLOCK):
                file.write(offset.to_bytes(8, "little") + os.urandom(BLOCK - 8))
            file.flush()
            os.fsync(file.fileno())

        cached = partial(job, bench, path, 20_000, work="read")
        entries = {"ringfence": cached(OURS), "pread": cached(PLAIN)}
        compare(bench, "Cached 4 KiB read, depth 1", entries, 1.1, slices=10)
        entries = {
            "ringfence": cached(OURS, depth=32),
            "pread": cached(PLAIN),
            "fio": fio(path, "--fixedbufs"),
        }
        compare(bench, "Cached 4 KiB read, depth 32", entries, 1.0, slices=2)

        evict(path)
        uncached = partial(job, bench, path, 10_000, OURS, depth=32)
        entries = {
            "ringfence (direct)": uncached("read_direct"),
            "ringfence (page cache)": uncached("read", before=evict),
            "ringfence (direct, epoll)": uncached("read_direct", driver="epoll"),
            "fio (direct, plain buffers)": fio(path, "--direct=1"),
            "fio (direct)": fio(path, "--direct=1", "--fixedbufs"),
        }
        compare(bench, "Uncached 4 KiB read, depth 32", entries, 1.1, slices=2)


def appends(bench: Bench) -> None:
    with TemporaryDirectory(dir=TARGET) as directory:
        remove = partial(Path.unlink, missing_ok=True)
        fresh = partial(job, bench, Path(directory, "log"), 100, before=remove)
        entries = {
            "ringfence (write, sync)": fresh(OURS, "write_and_sync"),
            "ringfence (append, sync)": fresh(OURS, "append_and_sync"),
            "ringfence (synced write)": fresh(OURS, "write_synced"),
            "bare ring (write, sync)": fresh(f"{PLAIN} --ring", "write_and_sync"),
            "plain calls": fresh(PLAIN, "write_and_sync"),
        }
        compare(bench, "Append 4 KiB and fdatasync", entries, 1.1, slices=6)
