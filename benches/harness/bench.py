"""What a section measures with."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .process import LOAD_CPU, Argv, Child, Failed, Sample
from .report import Report
from .samples import Samples

T = TypeVar("T")

#: Starts an entry's processes, and returns the function that takes one sample of them.
Start = Callable[[ExitStack], Callable[[], Sample]]


def shuffled(items: Iterable[T]) -> list[T]:
    return sorted(items, key=lambda _: random.random())


@dataclass(frozen=True)
class Bench:
    programs: Mapping[str, Path]
    report: Report
    charts: Path
    quick: bool
    most_rounds: int | None

    def command(self, line: str, *more: object) -> Argv:
        """Splits a command whose first word names a program of ours."""
        name, *words = line.split()
        if name not in self.programs:
            raise Failed(f"the program `{name}` is missing or did not build")
        return [self.programs[name], *words, *more]

    def closed_loop(self, stack: ExitStack, *flags: object) -> Child:
        """Starts the load generator, which then runs one slice each time it is asked."""
        load = Child(stack, self.command("load closed", *flags), LOAD_CPU)
        load.read()
        return load

    def cost_table(self, title: str, samples: Samples, base: str) -> None:
        """Prints each entry's CPU for one operation, beside that of `base`."""
        rows = [
            [name, samples.median(name, "cpu_ns"), samples.ratio(name, base, "cpu_ns")]
            + [samples.median(name, "per_second")]
            for name in samples
        ]
        self.report.table([title, "CPU each, ns", f"× {base}", "Per second"], rows)

    @contextmanager
    def attempt(self, name: str) -> Iterator[ExitStack]:
        """Reports a failure of the entry `name`, and lets the run go on."""
        try:
            with ExitStack() as stack:
                yield stack
        except Failed as failure:
            self.report.problem(name, str(failure))

    def interleave(
        self, label: str, entries: Mapping[str, Start], rounds: int, slices: int
    ) -> Samples:
        """Starts all entries afresh each round and samples them in turn, so drift hits all alike.

        An entry that fails at any point is reported and left out.
        """
        rounds = min(rounds, self.most_rounds or rounds)
        if self.quick:
            rounds, slices = 1, min(slices, 3)
        samples = Samples({name: [] for name in entries})

        @contextmanager
        def dropping(name: str) -> Iterator[None]:
            try:
                yield
            except Failed as failure:
                self.report.problem(name, str(failure))
                del samples[name]

        for _ in range(rounds):
            with ExitStack() as stack:
                take = {}
                for name in shuffled(samples):
                    samples[name].append([])
                    with dropping(name):
                        take[name] = entries[name](stack)
                for _ in range(slices):
                    for name in shuffled(samples):
                        with dropping(name):
                            samples[name][-1].append(take[name]())
        self.report.data[label] = samples
        return samples
