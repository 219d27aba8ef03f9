"""Loads PyTorch, and makes `towline._core` the extension that was built for its release.

PyTorch's C++ interface changes with each release, so the package has one folder for each release
that it was built for. The wheel has several, and a build from source has one.
"""

import sys
from pathlib import Path

import torch

_PREFIX = "_for_torch_"
_package = Path(__file__).parent
_release = ".".join(torch.__version__.split(".")[:2])
_built_for = [each.name.removeprefix(_PREFIX) for each in sorted(_package.glob(f"{_PREFIX}*"))]

if not _built_for:
    raise ImportError(
        f"the towline package in {_package} has no extension (in a checkout, run `./dev build`)"
    )
if _release not in _built_for:
    raise ImportError(
        f"towline was built for PyTorch {', '.join(_built_for)}, but {torch.__version__} is "
        f"installed (run `pip install 'torch=={_built_for[-1]}.*'`, or get a towline wheel that "
        f"lists PyTorch {_release}, or build towline from its source with `pip install "
        "--force-reinstall --no-deps --no-cache-dir SOURCE`)"
    )
sys.modules["towline"].__path__.insert(0, str(_package / f"{_PREFIX}{_release}"))
