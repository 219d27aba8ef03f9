"""Formats a benchmark's samples."""

import statistics


def spread(values: list[float], scale: float = 1, digits: int = 0) -> str:
    """Returns the median and the range, as text."""
    low, middle, high = (f(values) * scale for f in (min, statistics.median, max))
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
