"""Figures as Markdown tables."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import geometric_mean
from typing import Any

from fusion.bench.timing import Timing, on_one_clock

Figures = Mapping[str, Any]  # plain data, which JSON can hold

_RIVALS = {"xla": "jax.jit", "torch": "torch.compile", "cudnn": "cuDNN attention"}


def header(*titles: str) -> str:
    return f"{row(*titles)}\n{row(*['---'] * len(titles))}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def plain_table(rows: Mapping[str, Figures]) -> Iterator[str]:
    """A column for each figure."""
    titles = list(dict.fromkeys(title for figures in rows.values() for title in figures))
    yield header("", *titles)
    for name, figures in rows.items():
        values = (figures.get(title, "") for title in titles)
        yield row(name, *(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values))


def timed_table(rows: Iterable[tuple[str, Figures]], copy: Figures | None) -> Iterator[str]:
    """Workloads with the figures of `measure.time` and of any rivals, beside those of `measure.time_copy`."""
    titles = (f"Over {name}" for name in _RIVALS.values())
    yield header("Workload", "fusion, µs", "Clock", *titles, "Over jax.jit, host's clock", "Share of copy", "Error")
    right: list[dict[str, float]] = []
    for name, figures in rows:
        timings = {side: Timing(**figures[side]) for side in ("ours", *_RIVALS) if figures.get(side)}
        (ours, *others), clock = on_one_clock(list(timings.values()))
        gains = {side: seconds / ours for side, seconds in zip(list(timings)[1:], others, strict=True)}
        if not figures["wrong"]:
            right.append(gains)
        share = "not run"
        if copy:
            (seconds, copy_seconds), _ = on_one_clock([timings["ours"], Timing(**copy["time"])])
            share = f"{figures['floor'] / seconds / (copy['bytes'] / copy_seconds):.0%}"
        yield row(
            name,
            f"{ours * 1e6:.1f}",
            clock,
            *(f"{gains[side]:.2f}x" if side in gains else "not run" for side in _RIVALS),
            f"{timings['xla'].host / timings['ours'].host:.2f}x",
            share,
            f"{figures['error']:.0e}" + " WRONG" * figures["wrong"],
        )
    for side, name in _RIVALS.items():
        if ratios := [gains[side] for gains in right if side in gains]:
            yield f"\nOver {name}, as a geometric mean of {len(ratios)}: {geometric_mean(ratios):.2f}x"


def copy_sentence(copy: Figures) -> str:
    (seconds,), clock = on_one_clock([Timing(**copy["time"])])
    return f"A copy moves {copy['bytes'] / seconds / 1e12:.2f} TB/s, by the {clock}'s clock."
