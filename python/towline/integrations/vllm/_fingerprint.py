"""Keeps a fingerprint of one rank's weights, which does not depend on how a model is divided.

The model's fingerprint is a sum over all of its elements, modulo 2**64. Each element's bits are
multiplied by an odd random number for its weight's name and for each of its indices in the whole
weight. A rank reports one term for each piece that it holds, and equal terms count once.

Experts are in a kernel's own order. The sum for all engines takes their elements in any order, and
a second sum, for engines with the same kernel and division, takes them in place.
"""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from vllm.logger import init_logger

from ._messages import UNKNOWN_WEIGHTS, WeightReport
from ._shard_map import Piece, find_pieces, own_weights

_log = init_logger("vllm.towline")
_UNKNOWN = frozenset({(UNKNOWN_WEIGHTS, 0)})
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_SAMPLE_ELEMENTS = 256


def _random_number(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True) | 1


def _scramble(values: torch.Tensor) -> torch.Tensor:
    """Maps integers to random ones, and 0 to 0, so that padding adds nothing."""
    values = values.to(torch.int64, copy=True)
    for step in range(2):
        values *= _random_number(f"step {step}")
        values ^= values >> 29
    return values


def _factors(indices: torch.Tensor, dim: int) -> torch.Tensor:
    return _scramble(indices + _random_number(f"dimension {dim}")) | 1


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() in _INTEGERS:
        return tensor.view(_INTEGERS[tensor.element_size()])
    return tensor.unsqueeze(-1).contiguous().view(torch.int32)


def _chunk_elements(tensor: torch.Tensor) -> int:
    """A CPU's temporaries should fit its cache, and a GPU's should be worth a launch."""
    return 1 << 16 if tensor.is_cpu else 1 << 22


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields small views that cover a tensor, whatever its strides."""
    if rows := _chunk_elements(tensor) * len(tensor) // tensor.numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _chunks(row)


def _term(piece: Piece) -> int:
    bits = torch.atleast_1d(_bits(piece.tensor))
    if piece.unordered_shard is not None:
        experts = (_chunks(torch.atleast_1d(expert)) for expert in bits)
        bits = torch.stack([torch.stack([_scramble(x).sum() for x in e]).sum() for e in experts])

    def factors(dim: int, start: int, stop: int) -> torch.Tensor:
        places = piece.places.get(dim)
        indices = torch.arange(start, stop) if places is None else places[start:stop]
        return _factors(indices, dim).to(bits.device)

    last, total, start = bits.dim() - 1, 0, 0
    leading = [factors(dim, 0, bits.shape[dim]) for dim in range(last)]
    for part in bits.split(_chunk_elements(bits), last):
        stop = start + part.shape[last]
        total += int(_weighted_sum(part, leading, factors(last, start, stop)))
        start = stop
    # The high bits leave the sum alone, and keep two shards from being taken for copies.
    return total * _random_number(piece.name) % 2**64 + ((piece.unordered_shard or 0) << 64)


def _weighted_sum(
    bits: torch.Tensor, leading: list[torch.Tensor], columns: torch.Tensor
) -> torch.Tensor:
    if not leading:
        return (bits * columns).sum()
    step = _chunk_elements(bits) // bits[0].numel()
    if not step and len(leading) > 1:
        sums = torch.stack([_weighted_sum(each, leading[1:], columns) for each in bits])
    else:
        inner = columns
        for factors in reversed(leading[1:]):
            inner = torch.outer(factors, inner).flatten()
        chunks = (chunk.to(torch.int64, copy=True) for chunk in bits.split(max(step, 1)))
        sums = torch.cat([chunk.reshape(len(chunk), -1).mul_(inner).sum(1) for chunk in chunks])
    return (sums * leading[0]).sum()


class _Sample:
    """A few hundred elements of each weight, which show a change that nothing announced."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters = [each._parameters for each in model.modules() if each._parameters]
        self._addresses = self._read_addresses()
        self._views: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        for module in model.modules():
            for weight in own_weights(module).values():
                if weight.element_size() in _INTEGERS:
                    last = sum(
                        (n - 1) * s for n, s in zip(weight.shape, weight.stride(), strict=True)
                    )
                    step = last // _SAMPLE_ELEMENTS | 1
                    view = _bits(weight).as_strided((last // step + 1,), (step,))
                    self._views[view.device, view.dtype].append(view)
        self._values = {key: torch.cat(views).cpu() for key, views in self._views.items()}
        # On a stream of its own, a comparison does not wait for the model's steps.
        self._streams = {
            device: contextlib.nullcontext() if device.type == "cpu" else torch.Stream(device)
            for device, _ in self._views
        }

    def _read_addresses(self) -> list[int]:
        with torch._C.DisableTorchFunctionSubclass():
            tables = self._parameters
            return [
                each.data_ptr() for table in tables for each in table.values() if each is not None
            ]

    def differs(self) -> bool:
        if self._read_addresses() != self._addresses:
            return True
        for key, views in self._views.items():
            with self._streams[key[0]]:
                if not torch.equal(torch.cat(views).cpu(), self._values[key]):
                    return True
        return False


class RankFingerprint:
    """Reads all of the weights again only in a new epoch, or when its sample of them has changed.

    `peers` are the ranks of other engines that hold some of this model's experts. They can be
    asked only at the start, when all of them are here, so later weights are unknown.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        dtype: torch.dtype,
        peers: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        self._model, self._dtype, self._has_peers = model, dtype, peers is not None
        parts = [self._read()]
        if peers is not None:
            parts *= peers.size()
            torch.distributed.all_gather_object(parts, parts[0], group=peers)
        self.epoch = 0  # Each step brings this from the scheduler.
        self.report = WeightReport(epoch=0, revision=0, terms=frozenset().union(*parts))

    @torch.inference_mode()
    def _read(self) -> frozenset[tuple[str, int]]:
        self._sample = _Sample(self._model)
        pieces = find_pieces(self._model, self._dtype)
        return frozenset((piece.format, _term(piece)) for piece in pieces if piece.tensor.numel())

    def refresh(self) -> None:
        """Brings the report up to date."""
        if self.epoch == self.report.epoch and not self._sample.differs():
            return
        try:
            terms = _UNKNOWN if self._has_peers else self._read()
        except (torch.OutOfMemoryError, MemoryError) as error:
            _log.warning("Hand-offs will fail until the next `collective_rpc`: %s", error)
            terms = _UNKNOWN
        revision = self.report.revision + (terms != self.report.terms)
        self.report = WeightReport(self.epoch, revision, terms)
