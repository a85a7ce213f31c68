"""What every benchmark shares: a clock, and a report of ratios against their targets."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    """One measurement. ``at_least`` or ``at_most`` makes it a target."""

    name: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and not self.value >= self.at_least  # Or NaN.
        return too_low or (self.at_most is not None and self.value > self.at_most)


def seconds(call: Callable[[], object]) -> float:
    """Time one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object], budget: float = 1.0, least: int = 3) -> float:
    """Repeat a call ``least`` times or for ``budget`` seconds, whichever is longer."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < least or time.perf_counter() < deadline:
        times.append(seconds(call))
    return statistics.median(times)


def report(figures: Iterable[Figure]) -> None:
    """Print a Markdown table as the figures arrive; exit with 1 if a target was missed."""
    print("| Measurement | Value | Target |\n|---|---|---|")
    missed = False
    for figure in figures:
        target = "" if figure.at_least is None else f"at least {figure.at_least:g}"
        target += "" if figure.at_most is None else f"at most {figure.at_most:g}"
        target += " (missed)" * figure.missed
        value = f"{figure.value:,.0f}" if abs(figure.value) >= 100 else f"{figure.value:.3g}"
        print(f"| {figure.name} | {value} {figure.unit} | {target} |", flush=True)
        missed |= figure.missed
    raise SystemExit(missed)
