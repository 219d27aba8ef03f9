"""Reads one rank's regions of a version into a model, by vLLM's load plan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.distributed.weight_transfer import ParamMeta
from vllm.model_executor.model_loader.reload import plan_loads
from vllm.model_executor.model_loader.reload.direct import loadable_tensors, mark_loaded

from ..._common.errors import NotFoundError
from ..._pool.pool import Weights
from ..._reload.reloader import Reloader
from .._fused import fused_parts
from ._names import Stored
from ._overriding import overriding

DEFAULT_BATCH_BYTES = 256 << 20


class Regions:
    """The places in a model's memory that a version's tensors go to.

    The model must be in its checkpoint's layout, as it is after vLLM's `start_reload`. `filled`
    names the parameters that `read` writes to, and `rest` has the tensors that it leaves to the
    model's `load_weights`. `is_reported` is false if that method does not say what it has loaded.
    """

    def __init__(self, model: Any, stored: Mapping[str, Stored], batch_bytes: int) -> None:
        load_weights, reports = model.load_weights, []

        def reporting(named: Any) -> Any:
            reports.append(load_weights(named))
            return reports[-1]

        with overriding(model, load_weights=reporting):
            plan = plan_loads(model, [ParamMeta(k, v.dtype, v.shape) for k, v in stored.items()])
        self._made_for = stored, _places(model)
        self.is_reported = None not in reports
        self.filled: set[str] = {name for report in reports for name in report or ()}
        self.rest: dict[str, Stored] = {}
        tensors: dict[str, torch.Tensor] = {}
        slices, size = {}, 0
        for name, source in stored.items():
            parts = plan.get_dest(name)
            # A slice cannot describe a region whose dimensions the model's loader has split.
            if parts is None or any(len(box) != tensor.dim() for box, tensor in parts):
                self.rest[name] = source
                continue
            for write in plan.entries[name].writes:
                self.filled.add(f"{write.module}.{write.tensor}".lstrip("."))
            for box, tensor in parts:
                # The key starts with a batch's number. A reloader groups tensors by that number,
                # and so needs a buffer for only one batch at a time when it casts.
                key = f"{size // batch_bytes}.{name} {list(box)} to region {len(tensors)}"
                tensors[key], slices[key] = tensor, source.slice()
                for dim, (start, stop) in enumerate(box):
                    slices[key] = slices[key].narrow(dim, start, stop - start)
                size += tensor.numel() * source.dtype.itemsize
        _check_fused_parts(model, list(tensors.values()), self.rest)
        self._storages = {each.untyped_storage().data_ptr() for each in tensors.values()}
        self._reloader = Reloader(tensors, slices=slices, cast=True) if tensors else None

    def fits(self, model: torch.nn.Module, stored: Mapping[str, Stored]) -> bool:
        """Returns true if the version's layout and the model's memory are still as planned."""
        return self._made_for == (stored, _places(model))

    def lie_in(self, model: torch.nn.Module) -> bool:
        """Returns true if every region is still in one of the model's tensors."""
        held = (tensor.untyped_storage().data_ptr() for _, tensor in loadable_tensors(model))
        return self._storages.issubset(held)

    def read(self, model: torch.nn.Module, weights: Weights) -> int:
        """Fills the regions, and returns the number of bytes that were received."""
        for name in self.filled:
            mark_loaded(model, name)
        if self._reloader is None:
            return 0
        self._reloader.reload(weights)
        return self._reloader.progress()["bytes_loaded"]


def _check_fused_parts(
    model: torch.nn.Module, regions: list[torch.Tensor], rest: Mapping[str, Stored]
) -> None:
    """Raises if the regions fill some of a fused parameter and leave out a whole part of it."""
    spans = defaultdict(list)
    for region in regions:
        spans[region.untyped_storage().data_ptr()].append(_span(region))
    # The plan does not say where the other tensors go, so any of the right width may fill a part.
    widths = {each.shape[-1] for each in rest.values() if len(each.shape) > 1}
    has_vectors = any(len(each.shape) == 1 for each in rest.values())
    for name, label, part in fused_parts(model):
        if part.shape[-1] in widths or (has_vectors and part.dim() == 1):
            continue
        start, end = _span(part)
        written = spans[part.untyped_storage().data_ptr()]
        if written and not any(first < end and start < last for first, last in written):
            raise NotFoundError(f"the version has nothing for a part of {name!r}: its {label}")


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the addresses of a tensor's first byte and of the byte after its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size()


def _places(model: torch.nn.Module) -> list[tuple[object, ...]]:
    return [
        (name, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        for name, tensor in loadable_tensors(model)
        if hasattr(tensor, "_ckpt")
    ]


def whole_tensors(
    weights: Weights, stored: Mapping[str, Stored], batch_bytes: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields tensors for `load_weights`, and reads `batch_bytes` of them at a time."""
    for names in _batches(stored, batch_bytes):
        # Each tensor has its own memory, since vLLM may keep it.
        batch = {
            name: torch.empty(stored[name].shape, dtype=stored[name].dtype, device="cpu")
            for name in names
        }
        if all(stored[name].name == name for name in names):
            weights.read(batch)
        else:
            Reloader(batch, slices={name: stored[name].slice() for name in names}).reload(weights)
        for name in names:
            yield name, batch.pop(name)


def _batches(stored: Mapping[str, Stored], batch_bytes: int) -> Iterator[list[str]]:
    names: list[str] = []
    room = batch_bytes
    for name, each in stored.items():
        if names and each.nbytes > room:
            yield names
            names, room = [], batch_bytes
        names.append(name)
        room -= each.nbytes
    if names:
        yield names
