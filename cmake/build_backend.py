"""scikit-build-core, building against the PyTorch of the environment that is being installed into.

pip builds in isolation, where a PyTorch of its own could differ from the user's, and the extension
only loads beside the one that it was linked to.
"""

import os
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

_PROBE = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def _users_torch() -> str:
    """Its folder, or nothing. pip isolates a build through these two variables."""
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in isolation}
    probe = [sys.executable, "-c", _PROBE]
    return subprocess.run(probe, env=environment, capture_output=True, text=True).stdout.strip()


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    needed = build.get_requires_for_build_wheel(config_settings)
    return needed if _users_torch() else [*needed, "torch>=2.11"]


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = {"cmake.define.LibTorch_ROOT": _users_torch(), **(config_settings or {})}
    return build.build_wheel(wheel_directory, settings, metadata_directory)
