"""Computes a checksum of the weights that a VAE decodes or encodes with, for ranks to compare."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from .. import _core
from .._offload.streamer import streamed_blocks
from .._storage.wrappers import is_dtensor, unwrap

_PLAIN = torch.Tensor, torch.nn.Parameter
_OTHER_SIDE = {"decoder": "encoder", "encoder": "decoder"}


class WeightChecksum:
    """Reads every weight on each call, since PyTorch does not count edits through `.data`."""

    def __init__(self, vae: Any, side: str = "decoder") -> None:
        """Finds the weights. It must be called before the VAE's model `side` is hooked."""
        model = getattr(vae, side)
        holders = vae, model, getattr(model, "__self__", None)
        # This module holds the model's weights. It is None if no module does.
        self.module = next((each for each in holders if isinstance(each, Module)), None)
        self._unused = None if self.module is model else _OTHER_SIDE[side]
        self._fingerprints: list[int] | None = None
        self._checksum = 0

    def take(self) -> int:
        """Returns a checksum of the values, which does not depend on their strides or device.

        The checksum takes longer than a fingerprint does, so it is computed again only when a
        fingerprint has changed.
        """
        fingerprints = [_core.fingerprint(batch) for batch in self._batches()]
        if fingerprints != self._fingerprints:
            values = [each for batch in self._batches() for each in _core.fingerprint_values(batch)]
            digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
            self._fingerprints, self._checksum = fingerprints, int.from_bytes(digest, "little")
        return self._checksum

    def find_trainable(self) -> torch.Tensor | None:
        """Returns one of the weights that requires a gradient, if any does."""
        named = () if self.module is None else self.module.named_parameters()
        used = (each for name, each in named if name.partition(".")[0] != self._unused)
        return next((each for each in used if each.requires_grad), None)

    def _batches(self) -> Iterator[list[torch.Tensor]]:
        """Yields the weights in a state dict's order. A batch ends after any that were fetched."""
        root = self.module
        streamed = set(streamed_blocks)
        batch: list[torch.Tensor] = []
        stack: list[Any] = [] if root is None else [root]
        while stack:
            module = stack.pop()
            if module in streamed:
                yield batch + _plain(module.state_dict().values())
                batch = []
                continue
            if module._parameters or module._buffers:
                own = _own_weights(module)
                # Accelerate leaves an offloaded weight on `meta`, and keeps its values in a hook.
                if (kept := _offloaded_by_accelerate(module)) is not None:
                    yield batch + _plain(kept[k] if v.is_meta else v for k, v in own.items())
                    batch = []
                else:
                    batch += _plain(own.values())
            for name, child in reversed(list(module._modules.items())):
                if child is not None and not (module is root and name == self._unused):
                    stack.append(child)
        yield batch


def _own_weights(module: Any) -> dict[str, torch.Tensor]:
    """Returns a module's own saved tensors. Unsaved buffers may be caches that differ by rank."""
    own = {name: each for name, each in module._parameters.items() if each is not None}
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            own[name] = buffer
    return own


def _offloaded_by_accelerate(module: Module) -> Any:
    hook = vars(module).get("_hf_hook")
    for each in getattr(hook, "hooks", (hook,)) if hook is not None else ():
        if getattr(each, "offload", False):
            return each.weights_map
    return None


def _is_sharded(value: object) -> bool:
    return is_dtensor(value) and not all(each.is_replicate() for each in value.placements)


def _plain(values: Iterable[Any]) -> list[torch.Tensor]:
    """Returns the tensors among `values`, unwrapped. A sharded DTensor is left wrapped."""
    plain = []
    for each in values:
        if type(each) in _PLAIN or _is_sharded(each):
            plain.append(each)
        elif isinstance(each, torch.Tensor):
            plain += unwrap({"": each}).values()
    return plain
