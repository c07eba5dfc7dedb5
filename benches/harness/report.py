"""Prints Markdown as the run goes, and saves each section as Markdown and JSON."""

import json
import math
import platform
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from .build import ROOT
from .process import CPUS
from .samples import Ratio


@dataclass(frozen=True)
class Target:
    work: str
    measured: Ratio | float | None
    limit: float

    def row(self) -> list[object]:
        if self.measured is None:
            return [self.work, None, f"≤ {self.limit:,}", "**not measured**"]
        if isinstance(self.measured, Ratio):
            value, unit = self.measured.value, f"× {self.measured.base}"
        else:
            value, unit = self.measured, ""
        verdict = "met" if value <= self.limit else "**missed**"
        return [self.work, self.measured, f"≤ {self.limit:,}{unit}", verdict]


def cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def describe_machine() -> str:
    def output(*command: str) -> str:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(CPUS)} CPUs ({model[1] if model else platform.machine()}), "
        f"Linux {platform.release()}, {output('rustc', '--version')}, "
        f"commit {output('git', 'describe', '--always', '--dirty')}, "
        f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    )


class Report:
    def __init__(self, directory: Path, quick: bool) -> None:
        self.directory = directory
        self.machine = describe_machine()
        self.targets: list[Target] = []
        self.problems: list[str] = []
        self.current = ""
        self.text: list[str] = []
        self.data: dict[str, object] = {}
        directory.mkdir(parents=True, exist_ok=True)
        self.say(f"# Benchmarks\n\n{self.machine}")
        if quick:
            self.say("**A quick run shows that the programs work. Do not quote its figures.**")
        if len(CPUS) < 2:
            self.say("**The load shares the only CPU with the servers, which distorts them.**")

    def say(self, paragraph: str) -> None:
        self.text.append(paragraph)
        print(paragraph, end="\n\n", flush=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        lines = ["| " + " | ".join(map(cell, row)) + " |" for row in (header, *rows)]
        lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
        self.say("\n".join(lines))

    def problem(self, entry: str, cause: str) -> None:
        what = f"{entry} in `{self.current}`: {cause}"
        if what not in self.problems:
            self.problems.append(what)
            self.say(f"**FAILED: {what}.**")

    def target(self, work: str, measured: Ratio | float | None, limit: float) -> None:
        self.targets.append(Target(work, measured, limit))

    @contextmanager
    def section(self, name: str, title: str) -> Iterator[None]:
        self.current, self.text, self.data = name, [], {}
        earlier = len(self.targets)
        self.say(f"## {title}")
        yield
        targets = [asdict(target) for target in self.targets[earlier:]]
        saved = json.dumps({"machine": self.machine, "targets": targets, "samples": self.data})
        # JSON has no NaN.
        saved = json.dumps(json.loads(saved, parse_constant=lambda _: None))
        (self.directory / f"{name}.json").write_text(saved + "\n")
        self.save_text(name)

    def finish(self) -> None:
        self.text = []
        if self.targets:
            self.say("## Targets")
            self.table(["Work", "Measured", "Target", "Verdict"], map(Target.row, self.targets))
        if self.problems:
            self.say("## Failures\n\n" + "\n".join(f"- {what}" for what in self.problems))
        self.save_text("targets")
        print(f"Saved in {self.directory}")

    def save_text(self, name: str) -> None:
        (self.directory / f"{name}.md").write_text("\n\n".join([*self.text, self.machine]) + "\n")
