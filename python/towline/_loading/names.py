"""Matches a model's names to a source's, despite the parts that wrappers such as DDP add."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch

_Item = TypeVar("_Item")

# These wrappers take their part out of the keys of a state dict by themselves.
_UNSAVED_PARTS = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PEFT_PARTS = {"base_layer", "original_module"}
# A child with one of these names marks its parent as a wrapper, whatever the parent's class.
_WRAPPER_PARTS = {*_UNSAVED_PARTS, "_orig_mod"}
# These wrappers name their child with an ordinary word, so the parent's class must match too.
_CHILD_OF = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "PeftModel": "base_model",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
    "AuxiliaryTrainingWrapper": "original_module",
}
# A source has no classes, so there those words count only at the start of a name.
_WRAPPER_PREFIXES = ("module.", "base_model.model.")


def _without(name: str, parts: set[str]) -> str:
    return ".".join(part for part in name.split(".") if part not in parts)


def key_of(name: str) -> str:
    """Returns the key under which `load_state_dict` looks for the model's tensor `name`."""
    return _without(name, _UNSAVED_PARTS) if "_wrapped_module" in name else name


def _wrapped_child(module: torch.nn.Module) -> str | None:
    """Returns the name of the child that `module` wraps, or None if it is not a wrapper."""
    if found := _WRAPPER_PARTS.intersection(module._modules):
        return found.pop()
    if module._modules.keys().isdisjoint(_CHILD_OF.values()):
        return None
    children = (_CHILD_OF.get(kind.__name__) for kind in type(module).__mro__)
    return next((child for child in children if child in module._modules), None)


def innermost(model: torch.nn.Module) -> torch.nn.Module:
    """Returns the model inside any wrappers."""
    while child := _wrapped_child(model):
        model = model.get_submodule(child)
    return model


class ModelNames:
    """Translates a model's names. A name is *bare* when it has none of the wrappers' parts."""

    def __init__(self, model: torch.nn.Module, tensors: Iterable[str]) -> None:
        self.prefix: str = getattr(innermost(model), "base_model_prefix", "") or ""
        # Each module's path ends in a dot here, except the root's, which is empty.
        self._bare_paths: dict[str, str] = {}
        self._adapters: set[str] = set()
        self._walk(model, "", "")
        # Several modules may share a bare path. The innermost comes last, and so is the one kept.
        self._paths = {bare: path for path, bare in self._bare_paths.items()}
        own_parts = {part for bare in self._paths for part in bare.split(".")}
        self._foreign_parts = _WRAPPER_PARTS | (_PEFT_PARTS - own_parts)
        self._tensors = list(tensors)
        self._keys = set(map(key_of, self._tensors))

    def _walk(self, module: torch.nn.Module, path: str, bare: str) -> None:
        self._bare_paths[path] = bare
        if not module._modules:
            return
        wrapped = _wrapped_child(module)
        if wrapped is not None:
            others = [*module._modules, *module._parameters, *module._buffers]
            self._adapters.update(path + name for name in others if name != wrapped)
        for name, child in module._modules.items():
            if child is not None:
                self._walk(child, f"{path}{name}.", bare if name == wrapped else f"{bare}{name}.")

    @staticmethod
    def _translate(name: str, paths: Mapping[str, str]) -> str:
        """Replaces the longest of `paths` that `name` starts with."""
        end = name.rfind(".") + 1
        while name[:end] not in paths:
            end = name.rfind(".", 0, end - 1) + 1
        return paths[name[:end]] + name[end:]

    def bare(self, name: str) -> str:
        """Returns the bare form of one of the model's names."""
        return self._translate(name, self._bare_paths)

    def bare_in_source(self, name: str) -> str:
        """Returns the bare form of a source's name, which may come from other wrappers."""
        name = _without(name, self._foreign_parts)
        for prefix in _WRAPPER_PREFIXES:
            if prefix not in self._paths:
                name = name.removeprefix(prefix)
        return name

    def is_adapter(self, name: str) -> bool:
        """Returns true if a wrapper added the tensor, as PEFT adds LoRA's matrices."""
        return self.adapter_of(name) is not None

    def adapter_of(self, name: str) -> str | None:
        """Returns the name of the tensor's adapter, such as "default", or None."""
        parts = name.split(".") if self._adapters else []
        for end in range(1, len(parts) + 1):
            if ".".join(parts[:end]) in self._adapters:
                return parts[end] if end < len(parts) else ""
        return None

    @staticmethod
    def original_of(name: str) -> str | None:
        """Returns the original's name, if PEFT has copied the tensor for an adapter to train."""
        path, found, rest = name.partition(".modules_to_save.")
        return f"{path}.original_module.{rest.partition('.')[2]}" if found else None

    def match(self, stored: Mapping[str, _Item]) -> dict[str, _Item]:
        """Returns the same items, under the keys that the model's `load_state_dict` expects."""
        matched = {name: item for name, item in stored.items() if name in self._keys}
        for name, item in stored.items():
            if name in self._keys:
                continue
            key = self._key_for(self.bare_in_source(name))
            matched[name if key in matched or key in stored else key] = item
        return matched

    def _key_for(self, bare: str) -> str:
        lead = f"{self.prefix}."
        other = bare.removeprefix(lead) if bare.startswith(lead) else lead + bare
        keys = [key_of(self._translate(each, self._paths)) for each in (bare, other)]
        takes_other = self.prefix and keys[0] not in self._keys and keys[1] in self._keys
        return keys[1] if takes_other else keys[0]
