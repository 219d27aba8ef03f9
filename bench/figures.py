"""How samples are reported."""

import statistics


def spread(values: list[float], scale: float = 1, digits: int = 0) -> str:
    """The median, and the range."""
    low, middle, high = (f(values) * scale for f in (min, statistics.median, max))
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
