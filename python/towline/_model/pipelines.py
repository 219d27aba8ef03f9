"""Finds the model inside a `torch.compile` wrapper or a diffusers pipeline."""

import sys
from typing import Any, Protocol

import torch

from .._common.errors import InvalidArgumentError


class DiffusersPipeline(Protocol):
    """A diffusers pipeline."""

    @property
    def components(self) -> dict[str, Any]: ...


_DENOISERS = ("transformer", "unet")


def model_in(given: Any, component: str | None = None) -> tuple[Any, list[object]]:
    """Returns the model inside `given`, and the wrappers around it whose calls are requests."""
    callers: list[object] = []
    pipelines = sys.modules.get("diffusers.pipelines.pipeline_utils")
    if pipelines is not None and isinstance(given, pipelines.DiffusionPipeline):
        callers.append(given)
        given = _component_of(given, component)
    elif component is not None:
        raise InvalidArgumentError(f"`component` is for a pipeline, not a {type(given).__name__}")
    if isinstance(given, torch.nn.Module) and "_orig_mod" in given._modules:
        callers.append(given)
        given = given._orig_mod
    return given, callers


def _component_of(pipeline: Any, name: str | None) -> torch.nn.Module:
    models = {k: v for k, v in pipeline.components.items() if isinstance(v, torch.nn.Module)}
    name = name or next((each for each in _DENOISERS if each in models), None)
    if name not in models:
        raise InvalidArgumentError(
            f"`component` must name one of the pipeline's models: {', '.join(sorted(models))}"
        )
    return models[name]
