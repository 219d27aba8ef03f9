"""Finds the pool and the checkpoint's files, for any system that Towline is plugged into."""

import contextlib
import os

from .._common.errors import NotFoundError
from .._pool.pool import Pool, Weights


def default_address() -> str:
    return os.environ.get("TOWLINE_POOL", "127.0.0.1:7700")


def newest_with_files(
    pool: Pool, name: str, up_to: int | None = None
) -> tuple[Weights, dict[str, bytes]] | None:
    """Returns the newest version that carries files, and those files. A trainer's carry none."""
    for info in reversed(pool.list()):
        if info.name == name and (up_to is None or info.version <= up_to):
            with contextlib.suppress(NotFoundError):  # It may have been removed since the listing.
                weights = pool.open(name, info.version)
                if files := weights.files():
                    return weights, files
    return None
