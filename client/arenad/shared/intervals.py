"""How certain a median is."""

from collections.abc import Sequence


def median_interval(ordered: Sequence[float]) -> tuple[float, float]:
    """Two of the sorted samples, between which the true median lies 19 times in 20, whatever their distribution.

    Of fewer than 6 they are the ends, which are less sure. `Benchmark.noise` bounds the interval.
    """
    outside = max(0, round(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5) - 1)
    return ordered[outside], ordered[-1 - outside]
