"""Makes an ordinary model on `meta` of one that a library has filled with placeholders."""

import torch

from .. import _core
from .._views import meta_like
from .._wrappers import is_wrapper, rewrap, unwrap
from .libraries import Loaded, own_tensors
from .lowering import evaluate
from .placeholders import Placeholder

_OURS = ("_storage", "_meta", "_is_param")


def put_on_meta(loaded: Loaded, source: _core.Source) -> None:
    """Placeholders that are not the model's saved tensors, or views of those, get real values."""
    recording = loaded.recording
    # By the identity of what they replace, so that ties stay. That is kept alive beside each.
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def replacement(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in made:
            return made[id(tensor)][1]
        stand_in = recording.stand_in(tensor)
        if isinstance(stand_in, Placeholder):
            new = torch.empty_like(meta_like(stand_in))
            if isinstance(tensor, torch.nn.Parameter):
                new = torch.nn.Parameter(new, tensor.requires_grad)
            vars(new).update({k: v for k, v in vars(tensor).items() if k not in _OURS})
        elif is_wrapper(tensor):
            parts = {part: replacement(part, each) for part, each in unwrap({name: tensor}).items()}
            new = rewrap(name, tensor, parts).requires_grad_(tensor.requires_grad)
            vars(new).update(vars(tensor) | vars(new))
        else:
            new = tensor
        made[id(tensor)] = tensor, new
        return new

    def view_or_values(tensor: Placeholder) -> torch.Tensor:
        for old, new in made.values():
            if isinstance(old, Placeholder) and tensor.is_view_of(old):
                return new.detach().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        real: torch.Tensor = evaluate(source, tensor.value())
        return real

    for name, module, leaf, tensor in list(own_tensors(loaded.model)):
        is_saved = leaf not in module._non_persistent_buffers_set
        if is_saved and (new := replacement(name, tensor)) is not tensor:
            setattr(module, leaf, new)
    for module in loaded.model.modules():
        for held in (vars(module), module._buffers):
            for leaf, each in list(held.items()):
                stand_in = recording.stand_in(each) if isinstance(each, torch.Tensor) else None
                if isinstance(stand_in, Placeholder):
                    held[leaf] = view_or_values(stand_in)
