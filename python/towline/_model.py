"""torch.nn.Module in the engine's terms."""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from . import _core
from ._arena import Tensors, as_dict
from ._errors import InvalidArgumentError


def state_of(model: torch.nn.Module | Tensors) -> _core.ModelState:
    """The live tensors that a checkpoint should fill."""
    if not isinstance(model, torch.nn.Module):
        return _core.ModelState(as_dict(model), {}, "", {})
    buffers = {}
    unsaved = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, leaf = name.rpartition(".")
        if leaf not in model.get_submodule(owner)._non_persistent_buffers_set:
            buffers[name] = buffer
        elif buffer.is_meta:
            raise InvalidArgumentError(
                f"the buffer {name!r} is on the meta device, and no checkpoint holds it "
                "(build the model under towline.meta_parameters())"
            )
        else:
            unsaved[name] = buffer
    parameters: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    # transformers' name for the part of a path that its checkpoints may lack.
    prefix = getattr(model, "base_model_prefix", "") or ""
    return _core.ModelState(parameters, buffers, prefix, unsaved)


def find_blocks(model: torch.nn.Module) -> list[str]:
    """The paths of the model's repeated blocks."""
    return _core.find_blocks(
        [
            (path, type(module).__qualname__)
            for path, module in model.named_modules()
            if path and is_callable(module) and next(module.parameters(), None) is not None
        ]
    )


def is_callable(module: torch.nn.Module) -> bool:
    """False for containers such as ModuleList, whose hooks never run."""
    return type(module).forward is not torch.nn.Module.forward


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules built inside get their parameters on `meta`, and their buffers as usual.

    Unlike under `torch.device("meta")`, buffers that no checkpoint holds, such as rotary tables,
    get their values. It affects every thread.
    """

    # By identity, and weakly: tying registers one parameter twice.
    moved: MutableMapping[torch.Tensor, torch.Tensor] = WeakIdKeyDictionary()

    def to_meta(_module: torch.nn.Module, _name: str, parameter: torch.Tensor) -> Any:
        if not parameter.is_meta and parameter not in moved:
            on_meta = torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(on_meta).update(vars(parameter))
            moved[parameter] = on_meta
        return moved.get(parameter, parameter)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
