"""Keeps the ranks of one engine in step while they load weights."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from vllm import distributed

from ..._common.errors import RankError, TimeoutError
from ..._pool.pool import Pool, Weights

_Value = TypeVar("_Value")
_ATTEMPTS = 100


class Ranks:
    """The ranks that hold one model between them. Each of them makes the same calls, in order.

    Only one pipeline stage holds a draft model. `spans_replicas` adds the data-parallel ranks that
    share experts. They start together, but each is told to reload by a call of its own.
    """

    def __init__(self, *, is_draft: bool, spans_replicas: bool = False) -> None:
        self._groups: list[Any] = []
        if distributed.model_parallel_is_initialized():
            self._groups.append(distributed.get_tp_group())
            if not is_draft:
                self._groups += [distributed.get_pcp_group(), distributed.get_pp_group()]
                self._groups += [distributed.get_dp_group()] if spans_replicas else []

    def open(self, pool: Pool, name: str, version: int | None) -> Weights:
        """Pins the same version on every rank, even while newer ones are being published."""
        for _ in range(_ATTEMPTS):
            with self.failing_together():
                weights = pool.open(name, version)
            versions = self._union({weights.version})
            if len(versions) == 1:
                return weights
        raise TimeoutError(
            f"the ranks keep opening different versions of {name!r}, such as {sorted(versions)} "
            "(give all of them the same `version`)"
        )

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Opens a block in which an exception on one rank raises `RankError` on the others."""
        try:
            yield
        except Exception as error:
            self._union({f"{type(error).__name__}: {error}"})
            raise
        if failures := self._union(set[str]()):
            raise RankError(f"another rank could not load its weights: {min(failures)}")

    def _union(self, values: set[_Value]) -> set[_Value]:
        for group in self._groups:
            if group.world_size > 1:
                gathered = [values] * group.world_size
                dist.all_gather_object(gathered, values, group.cpu_group)
                values = values.union(*gathered)
        return values
