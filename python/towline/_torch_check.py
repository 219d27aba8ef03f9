"""Loads PyTorch, and refuses one that the extension was not built for."""

import torch

from ._build import TORCH_VERSION

if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
    raise ImportError(
        f"towline was built for PyTorch {TORCH_VERSION}, but {torch.__version__} is installed "
        "(build it again: pip install --force-reinstall --no-deps --no-cache-dir <its source>)"
    )
