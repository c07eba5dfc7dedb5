"""Medians and paired ratios."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from .process import Sample


@dataclass(frozen=True)
class Ratio:
    value: float
    #: Half the width of the 90% bootstrap interval over the rounds; none for a single round.
    noise: float | None
    base: str

    def __str__(self) -> str:
        return f"{self.value:.2f}" + ("" if self.noise is None else f" ± {self.noise:.2f}")


class Samples(dict[str, list[list[Sample]]]):
    """For each entry that ran, the slices of each round. Slices at one index were neighbours."""

    def median(self, name: str, key: str) -> float | None:
        if name not in self:
            return None
        return median(sample[key] for slices in self[name] for sample in slices)

    def ratio(self, name: str, base: str, key: str) -> Ratio | None:
        """The median over rounds of the median over paired slices."""
        if name not in self or base not in self:
            return None
        rounds = [
            median(ours[key] / theirs[key] for ours, theirs in zip(*both, strict=True))
            for both in zip(self[name], self[base], strict=True)
        ]
        chance = random.Random(0)
        resampled = sorted(median(chance.choices(rounds, k=len(rounds))) for _ in range(400))
        noise = (resampled[379] - resampled[20]) / 2 if len(rounds) > 1 else None
        return Ratio(median(rounds), noise, base)

    def ratio_to_best(self, name: str, peers: Iterable[str], key: str) -> Ratio | None:
        """The ratio to the peer that costs least, which is unknown unless all of them ran."""
        ratios = [self.ratio(name, peer, key) for peer in peers]
        if None in ratios:
            return None
        return max(filter(None, ratios), key=lambda ratio: ratio.value)
