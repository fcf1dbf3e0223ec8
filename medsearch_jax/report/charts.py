"""The layout of small line and scatter charts, which macros.html renders as SVG."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from medsearch_jax.report.formatting import format_si

WIDTH = 520
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 58, 18, 12, 42
# Variables of page.css.
ACCENT_COLOR, MUTED_COLOR, HIGHLIGHT_COLOR = "var(--accent)", "var(--faint)", "var(--highlight)"

type Chart = dict[str, Any]


class Point(NamedTuple):
    """A data point, with its marker's tooltip and radius."""

    x: float
    y: float
    tooltip: str = ""
    radius: float = 3.5


class Series(NamedTuple):
    """Points in one color. The style is `dots`, `line`, `linked` (both), `steps`, `guide` or `ring`."""

    label: str
    points: Sequence[Point]
    color: str
    style: str = "dots"


class Axis(NamedTuple):
    """An axis. Limits that are not given are the data's; points beyond a limit are drawn hollow, on it."""

    label: str
    low: float | None = None
    high: float | None = None
    log: bool = False
    integer_ticks: bool = False


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float], start: float, end: float) -> None:
        self._axis, self._start, self._end = axis, start, end
        low = self._transform(min(values) if axis.low is None else axis.low)
        high = max(low, self._transform(max(values) if axis.high is None else axis.high))
        margin = 0.05 * (high - low) if high - low > 1e-9 else 0.3 if axis.log else 0.01 * abs(high) or 1
        self._low = low - margin * (axis.low is None)
        self._high = high + margin * (axis.high is None or high == low)

    def _transform(self, value: float) -> float:
        return math.log10(value) if self._axis.log else value

    def contains(self, value: float) -> bool:
        return self._low - 1e-12 <= self._transform(value) <= self._high + 1e-12

    def __call__(self, value: float) -> float:
        fraction = min(max((self._transform(value) - self._low) / (self._high - self._low), 0), 1)
        return round(self._start + fraction * (self._end - self._start), 1)

    def list_ticks(self) -> list[tuple[float, str]]:
        if not self._axis.log:
            values = choose_tick_values(self._low, self._high, self._axis.integer_ticks)
        elif self._high - self._low < 1:
            values = choose_tick_values(10**self._low, 10**self._high, self._axis.integer_ticks)
        else:
            steps = (1, 2, 5) if self._high - self._low < 2.7 else (1,)
            powers = range(math.floor(self._low), math.ceil(self._high) + 1)
            values = [step * 10.0**power for power in powers for step in steps]
        values = [value for value in values if self.contains(value)]
        labels = [format_si(value) if value >= 1000 else f"{value:g}" for value in values]
        if len(set(labels)) < len(labels):
            labels = [f"{value:,.10g}" for value in values]
        return [(self(value), label) for value, label in zip(values, labels, strict=True)]


def choose_tick_values(low: float, high: float, integer_ticks: bool = False) -> list[float]:
    """Returns y_scale to seven multiples of 1, 2 or 5 times a power of ten.

    >>> choose_tick_values(0.93, 1.0)
    [0.94, 0.96, 0.98, 1.0]
    """
    min_step = max((high - low) / 6, integer_ticks)
    step = min(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(min_step))) >= min_step)
    return [round(i * step, 12) for i in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def layout_chart(title: str, x: Axis, y: Axis, series: Sequence[Series], height: int = 300) -> Chart | None:
    """Returns a chart in SVG coordinates, or None if it has no finite point."""
    finite_series = [
        s._replace(points=[p for p in s.points if math.isfinite(p.x) and math.isfinite(p.y)]) for s in series
    ]
    visible_series = [s for s in finite_series if s.points]
    if not visible_series:
        return None
    x_scale = _Scale(x, [p.x for s in visible_series for p in s.points], LEFT_MARGIN, WIDTH - RIGHT_MARGIN)
    y_scale = _Scale(y, [p.y for s in visible_series for p in s.points], height - BOTTOM_MARGIN, TOP_MARGIN)
    return {
        "title": title,
        "width": WIDTH,
        "height": height,
        "box": (LEFT_MARGIN, TOP_MARGIN, WIDTH - RIGHT_MARGIN, height - BOTTOM_MARGIN),
        "x": {"label": x.label, "ticks": x_scale.list_ticks()},
        "y": {"label": y.label, "ticks": y_scale.list_ticks()},
        "is_clipped": not all(y_scale.contains(p.y) for s in visible_series for p in s.points),
        "series": [_layout_series(s, x_scale, y_scale) for s in visible_series],
    }


def _layout_series(series: Series, x_scale: _Scale, y_scale: _Scale) -> dict[str, Any]:
    points = [p._replace(x=x_scale(p.x), y=y_scale(p.y)) for p in series.points]
    path_commands = (f"H{p.x}V{p.y}" if series.style == "steps" else f"L{p.x} {p.y}" for p in points[1:])
    has_markers = series.style in ("dots", "linked", "ring") or (series.style == "line" and len(points) == 1)
    return {
        "label": series.label,
        "color": series.color,
        "style": series.style,
        "path": "" if series.style in ("dots", "ring") else f"M{points[0].x} {points[0].y}{''.join(path_commands)}",
        "markers": [
            (p, not y_scale.contains(original.y))
            for p, original in zip(points, series.points, strict=True)
            if has_markers
        ],
    }
