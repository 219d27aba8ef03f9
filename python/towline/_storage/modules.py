"""Lists the tensors and the blocks of a `torch.nn.Module`, in the form that the engine takes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _core
from .._common import arguments
from .._common.errors import InvalidArgumentError
from .views import views_following
from .wrappers import follow_inner_tensors, unwrap

Blocks = Iterable[str | torch.nn.Module]
_Named = dict[str, torch.Tensor]


def reshard(model: object) -> bool:
    """Makes FSDP2 drop its gathered parameters. Returns false if the model does not use FSDP2."""
    modules: Iterable[Any] = model.modules() if isinstance(model, torch.nn.Module) else ()
    sharded = [module for module in modules if hasattr(type(module), "set_reshard_after_backward")]
    for module in sharded:
        module.reshard()
    return bool(sharded)


def classify_tensors(model: torch.nn.Module) -> tuple[_Named, _Named, _Named]:
    """Returns the parameters, the buffers that a checkpoint holds, and the other buffers."""
    parameters: _Named = {}
    buffers: _Named = {}
    unsaved: _Named = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        parameters.update({prefix + k: v for k, v in module._parameters.items() if v is not None})
        for leaf, buffer in module._buffers.items():
            if buffer is not None:
                is_unsaved = leaf in module._non_persistent_buffers_set
                (unsaved if is_unsaved else buffers)[prefix + leaf] = buffer
    if unsaved:  # A buffer that is a view of a weight is left out, because it follows the weight.
        weights = set(map(_core.storage_id, parameters.values())) - {0}
        unsaved = {k: v for k, v in unsaved.items() if _core.storage_id(v) not in weights}
    return parameters, buffers, unsaved


def saved_tensors(model: torch.nn.Module, parameters: Mapping[str, Any] | None = None) -> _Named:
    """Returns the tensors that belong in a checkpoint. `parameters` replace the model's own."""
    own, buffers, _ = classify_tensors(model)
    return {**(parameters or own), **buffers}


def all_tensors(model: torch.nn.Module) -> _Named:
    """Returns the model's parameters and buffers, unwrapped."""
    parameters, buffers, unsaved = classify_tensors(model)
    return unwrap(parameters | buffers | unsaved)


@contextlib.contextmanager
def leaving_meta(model: torch.nn.Module) -> Iterator[None]:
    """Makes views and wrappers follow the tensors on `meta` that the caller gives memory to."""
    on_meta = {name: each for name, each in all_tensors(model).items() if each.is_meta}
    with views_following(on_meta):
        yield
    if on_meta:
        follow_inner_tensors(model)


def check_unsaved(unsaved: Mapping[str, torch.Tensor]) -> None:
    for name, buffer in unsaved.items():
        if buffer.is_meta:
            raise InvalidArgumentError(
                f"the buffer {name!r} is on the meta device, and no checkpoint holds it "
                "(build the model under towline.meta_parameters())"
            )


def tensors_in_blocks(
    model: torch.nn.Module, blocks: Mapping[str, torch.nn.Module]
) -> tuple[_Named, _Named, _Named]:
    """Returns what `classify_tensors` does, unwrapped, and with each block under one path only."""
    modules = set(blocks.values())
    repeats = tuple(
        f"{path}."
        for path, module in model.named_modules(remove_duplicate=False)
        if module in modules and path not in blocks
    )
    parameters, buffers, unsaved = (
        unwrap({name: tensor for name, tensor in kind.items() if not name.startswith(repeats)})
        for kind in classify_tensors(model)
    )
    return parameters, buffers, unsaved


def choose_blocks(model: Any, blocks: Blocks | None) -> dict[str, torch.nn.Module]:
    """Returns the blocks that the caller chose, by path. The default is the repeated blocks."""
    arguments.check_module(model)
    modules = dict(model.named_modules())
    paths = {module: path for path, module in modules.items()}
    if blocks is None:
        blocks = find_blocks(model)
    elif isinstance(blocks, str):  # A single string is the path of a container of blocks.
        if blocks not in modules:
            raise InvalidArgumentError(f"the model has no submodule {blocks!r}")
        blocks = modules[blocks].children()
    elif not isinstance(blocks, Iterable):
        raise InvalidArgumentError(f"`blocks` lists submodules or their paths; it is {blocks!r}")
    chosen = {}
    for block in blocks:
        if not isinstance(block, str | torch.nn.Module):
            raise InvalidArgumentError(f"a block is a submodule or its path, not {block!r}")
        path = block if isinstance(block, str) else paths.get(block)
        if not path or path not in modules:
            spelled = repr(block) if isinstance(block, str) else type(block).__name__
            raise InvalidArgumentError(f"the block {spelled} is not a submodule of the model")
        if not is_callable(modules[path]):
            raise InvalidArgumentError(f"{path!r} is never called: pass the blocks that it holds")
        chosen[path] = modules[path]
    return chosen


def find_blocks(model: torch.nn.Module) -> list[str]:
    """Returns the paths of the model's blocks, which are the members of its stacks."""
    return _core.find_blocks(
        [
            (path, type(module).__qualname__)
            for path, module in model.named_modules()
            if path and is_callable(module) and next(module.parameters(), None) is not None
        ]
    )


def is_callable(module: torch.nn.Module) -> bool:
    """Returns false for containers such as ModuleList, whose hooks never run."""
    return type(module).forward is not torch.nn.Module.forward or "forward" in vars(module)


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules built inside get their parameters on `meta`, and their buffers as usual.

    Unlike under `torch.device("meta")`, buffers that no checkpoint holds, such as rotary tables,
    get their values. It affects every thread.
    """

    # Each moved parameter is remembered weakly and by identity, because tying registers it twice.
    moved: MutableMapping[torch.Tensor, torch.Tensor] = WeakIdKeyDictionary()

    def to_meta(_module: torch.nn.Module, _name: str, parameter: torch.Tensor) -> Any:
        if not parameter.is_meta and parameter not in moved:
            on_meta = torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(on_meta).update(vars(parameter) | vars(on_meta))
            moved[parameter] = on_meta
        return moved.get(parameter, parameter)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
