"""Feeds SGLang's models from a pool, in each rank, when they start and when they are updated."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from sglang.srt.model_loader.loader import DefaultModelLoader, DummyModelLoader
from sglang.srt.runtime_context import get_parallel

from ..._common.errors import InvalidArgumentError, MismatchError, NotFoundError, RankError
from ..._pool.pool import Pool, Weights
from .._fused import fused_parts
from ._address import Address, address_behind, is_address, parse

_Named = Generator[tuple[str, torch.Tensor], None, None]

# Each model's version stays pinned. SGLang reads it again to undo an update, and the pool may have
# removed it by then.
_served: weakref.WeakKeyDictionary[torch.nn.Module, dict[Address, Weights]]
_served = weakref.WeakKeyDictionary()


def release_version(result: None, runner: Any, new_model: torch.nn.Module, **fields: Any) -> None:
    """Gives up a model's pin once it has been updated from something other than a pool."""
    if address_behind(fields["model_path"]) is None:
        _served.pop(new_model, None)


def choose_loader(original: Callable[..., Any], load_config: Any, model_config: Any = None) -> Any:
    loader = original(load_config, model_config)
    if model_config is None or address_behind(model_config.model_path) is None:
        return loader
    is_update = is_address(model_config.model_path)
    if type(loader) is DummyModelLoader and not is_update:
        return loader
    # An update inherits the format that the engine started with, which may be `dummy`.
    return PoolLoader(load_config, model_config, type(loader))


class PoolLoader(DefaultModelLoader):
    """Does as SGLang's default loader, with a version's tensors in place of a checkpoint's.

    SGLang undoes an update that raises while it loads, and stops the engine if one raises earlier.
    So nothing here is checked or read before the load.
    """

    def __init__(self, load_config: Any, model_config: Any, replaced: type) -> None:
        super().__init__(load_config)
        self._path: str = model_config.model_path
        self._is_draft = bool(model_config.is_draft_model)
        self._replaced = replaced
        self._whole: _Named | None = None
        self._pinned_before: dict[Address, Weights] = {}
        self._pinned: dict[Address, Weights] = {}

    def _get_all_weights(self, model_config: Any, model: torch.nn.Module) -> _Named:
        def read() -> _Named:
            yield from self._read(self.Source.init_new(model_config, model))
            for source in getattr(model, "secondary_weights", ()):
                yield from self._read(source)

        self._whole = read()
        return self._whole

    def _get_weights_iterator(self, source: Any) -> _Named:
        self._whole = self._read(source)
        return self._whole

    def _read(self, source: Any) -> _Named:
        path = address_behind(source.model_or_path)
        if path is None:
            yield from super()._get_weights_iterator(source)
            return
        address = parse(path)
        if address.version is None:
            raise InvalidArgumentError(f"the ranks need one version of {path} (add @VERSION to it)")
        if source.allow_patterns_overrides is not None:
            raise InvalidArgumentError("this model chooses among files, and a version has none")
        if self._replaced not in (DefaultModelLoader, DummyModelLoader):
            raise InvalidArgumentError(f"SGLang's {self._replaced.__name__} cannot read a pool")
        try:
            self._pinned[address] = Pool(address.pool).open(address.name, address.version)
        except NotFoundError:
            if address not in self._pinned_before:
                raise
            self._pinned[address] = self._pinned_before[address]
        tensors = self._pinned[address].items()
        if (draft := self.load_config.draft_model_idx) is not None:
            yield from self._filter_mtp_weights(tensors, source.prefix, draft)
        else:
            yield from ((source.prefix + name, tensor) for name, tensor in tensors)

    def load_weights_and_postprocess(
        self, model: torch.nn.Module, weights: _Named, target_device: torch.device
    ) -> None:
        # Elastic expert parallelism reloads a few experts, on some of the ranks.
        is_whole = weights is self._whole
        address = parse(address_behind(self._path) or self._path)
        # A draft model takes some of its weights from the target, after it has loaded.
        is_checked = is_whole and address.strict and not self._is_draft
        is_update = is_whole and is_address(self._path)
        self._pinned_before = _served.get(model, {})
        try:
            with _failing_on_every_rank() if is_update else contextlib.nullcontext():
                with _requiring_values(model, address) if is_checked else contextlib.nullcontext():
                    self.load_weights_only(
                        model, weights, target_device, validate_complete=is_whole
                    )
                self.postprocess_weights(model, target_device)
            _served[model] = self._pinned
        finally:
            # SGLang keeps the first loader for as long as it runs, and it must hold no pin.
            weights.close()
            self._pinned_before, self._pinned = {}, {}


@contextlib.contextmanager
def _failing_on_every_rank() -> Iterator[None]:
    """Has all tensor-parallel ranks undo an update if one must, so that they keep one version."""
    group = get_parallel().tp_group
    try:
        yield
    except Exception as error:
        group.all_gather_object(str(error) or type(error).__name__)
        raise
    for rank, failure in enumerate(group.all_gather_object(None)):
        if failure is not None:
            raise RankError(f"rank {rank} failed: {failure}")


@contextlib.contextmanager
def _requiring_values(model: torch.nn.Module, origin: Address) -> Iterator[None]:
    """Raises if the block leaves a weight or a bias unwritten.

    SGLang's models skip the names that they do not know, and do not say what they have loaded. So
    the first element of each parameter, and of each part of a fused one, is a NaN until something
    overwrites it.
    """

    def first_elements() -> dict[tuple[str, int], torch.Tensor]:
        parts = [(name, repr(name), each.data) for name, each in model.named_parameters()]
        parts += [(name, f"{name!r} ({label})", each) for name, label, each in fused_parts(model)]
        return {
            (label, int(each.storage_offset())): each[(0,) * each.dim()]
            for name, label, each in parts
            if name.endswith(("weight", "bias"))
            and each.dtype in (torch.float32, torch.float16, torch.bfloat16)
            and each.numel() > 0
            and not each.is_meta
        }

    saved = {name: each.clone() for name, each in first_elements().items()}
    for element in first_elements().values():
        element.fill_(torch.nan)
    try:
        yield
    finally:
        left = {k: v for k, v in first_elements().items() if k in saved and v.isnan()}
        for name, element in left.items():
            element.copy_(saved[name])
    if left:
        raise MismatchError(
            f"{origin} has no values for some of the model's parameters, such as "
            f"{next(iter(left))[0]} (publish a checkpoint's names, or add ?strict=false)"
        )
