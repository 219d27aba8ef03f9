"""Defines `Group`, which runs collectives among ranks."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, overload

import torch
import torch.distributed as dist

from .. import _core
from .._common import arguments
from .._common.closing import Closing, close_at_exit
from .._common.errors import Error, InvalidArgumentError, code_of
from .._storage.arena import Arena, Tensors, borrow, borrow_values
from .agent import Setting, settings

_REDUCTIONS = ("sum", "min", "max")  # These are in the order of `Reduction` in transport/group.hpp.


class Group(Closing):
    """Ranks that call the same collectives in the same order.

    A collective that fails on one rank raises on all, and they can go on to the next. One thread at
    a time may use a group and its subgroups.
    """

    def __init__(self, core: _core.Group) -> None:
        if not isinstance(core, _core.Group):
            raise InvalidArgumentError("make a group with Group.from_torch")
        self._core = core
        close_at_exit(core)

    @classmethod
    def from_torch(
        cls,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        timeout: float = 600.0,
        nccl: bool = False,
        **options: Setting,
    ) -> "Group":
        """Forms a group of the ranks of `process_group`, each of which must call this.

        The process group is used only for the ranks to meet. `None` means the default group or, if
        there is none, the processes that `torchrun` started. `timeout` is how long to wait for a
        rank that is alive and does not come. `options` are those of `Agent`.

        With `nccl` on every rank, collectives whose tensors are all on the ranks' current GPUs use
        NCCL. Without it, they use the transport as all other collectives do.
        """
        arguments.seconds(timeout)
        how = settings(options), timeout, arguments.device("cuda") if nccl else None
        if process_group is None and not dist.is_initialized():
            return cls(_core.Group.join_launched(*how))
        ranks = dist.group.WORLD if process_group is None else process_group
        if not isinstance(ranks, dist.ProcessGroup):
            raise InvalidArgumentError(
                f"expected a process group that this rank is in, not {process_group!r}"
            )
        store = ranks.get_group_store()
        return cls(_core.Group.join(store, ranks.rank(), ranks.size(), *how))

    @property
    def rank(self) -> int:
        return self._core.rank

    @property
    def size(self) -> int:
        return self._core.size

    def route(self, rank: int) -> str:
        """Says how this rank reaches another. See `Peer.route`."""
        return self._core.route(self._rank(rank))

    def subgroup(self, ranks: Sequence[int]) -> "Group | None":
        """Returns a group of `ranks` in this order, or `None` on other ranks. It does not wait."""
        core = self._core.subgroup([self._rank(rank) for rank in ranks])
        return None if core is None else Group(core)

    def barrier(self) -> None:
        self._core.barrier()

    def broadcast(self, tensors: Tensors, root: int = 0) -> None:
        """Fills every other rank's `tensors` from the root's."""
        with self._checking():
            root = self._rank(root)
            borrowed = borrow_values(tensors) if root == self.rank else borrow(tensors)
        self._core.broadcast(borrowed, root)

    def gather(
        self, tensors: Tensors, root: int = 0, *, into: Sequence[Tensors] | None = None
    ) -> list[Tensors] | None:
        """Does as `all_gather`, but only the root receives. The other ranks get `None`."""
        with self._checking():
            root = self._rank(root)
            mine = borrow_values(tensors)
            destinations = self._destinations(into if root == self.rank else None)
        received = self._core.gather(mine, root, destinations)
        return _results(tensors, received, into) if root == self.rank else None

    @overload
    def all_gather(self, tensors: torch.Tensor) -> list[torch.Tensor]: ...
    @overload
    def all_gather(
        self, tensors: Tensors, *, into: Sequence[Tensors] | None = None
    ) -> list[Tensors]: ...
    def all_gather(
        self, tensors: Tensors, *, into: Sequence[Tensors] | None = None
    ) -> Sequence[Tensors]:
        """Returns each rank's tensors, whatever their shapes, in new memory or in `into[rank]`."""
        with self._checking():
            mine = borrow_values(tensors)
            destinations = self._destinations(into)
        return _results(tensors, self._core.all_gather(mine, destinations), into)

    def all_reduce(self, tensors: Tensors, op: Literal["sum", "min", "max"] = "sum") -> None:
        """Combines the ranks' tensors in place. Every rank gets the same bits."""
        with self._checking():
            if op not in _REDUCTIONS:
                raise InvalidArgumentError(f"op must be 'sum', 'min' or 'max', not {op!r}")
            borrowed = borrow(tensors)
        self._core.all_reduce(borrowed, _REDUCTIONS.index(op))

    def exchange(self, send: Mapping[int, Tensors], receive: Mapping[int, Tensors]) -> None:
        """Sends to and receives from neighbours, by rank. A rank that has none calls it too."""
        with self._checking():
            if not (isinstance(send, Mapping) and isinstance(receive, Mapping)):
                raise InvalidArgumentError("`send` and `receive` map ranks to tensors")
            outgoing = {self._rank(to): borrow_values(each) for to, each in send.items()}
            incoming = {self._rank(rank): borrow(each) for rank, each in receive.items()}
        self._core.exchange(outgoing, incoming)

    @contextlib.contextmanager
    def round(self) -> Iterator[None]:
        """Opens a block in which an exception on one rank raises `RankError` on the others.

        The ranks are in step again after the block, however many collectives each had completed.
        """
        self._core.enter_round()
        try:
            yield
        except BaseException as error:
            self._core.leave_round(_describe(error))
            raise
        self._core.leave_round(None)

    def close(self) -> None:
        """Disconnects the whole group, with its subgroups. The other ranks see this one as gone."""
        self._core.close()

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        """Tells the other ranks if this rank's arguments keep it from starting a collective."""
        try:
            yield
        except BaseException as error:
            self._core.refuse(_describe(error))
            raise

    def _rank(self, rank: int) -> int:
        number = arguments.whole_number(rank, "a rank")
        if number >= self.size:
            raise InvalidArgumentError(f"a group of {self.size} has no rank {number}")
        return number

    def _destinations(self, into: Sequence[Tensors] | None) -> list[_core.TensorSet]:
        if into is not None and len(into) != self.size:
            raise InvalidArgumentError(f"`into` has {len(into)} entries for {self.size} ranks")
        return [] if into is None else [borrow(each) for each in into]

    def __repr__(self) -> str:
        return f"<towline.Group rank {self.rank} of {self.size}>"


@contextlib.contextmanager
def failing_on_every_rank(group: Group | None) -> Iterator[None]:
    """Tells the other ranks of an exception that keeps this rank from starting a collective."""
    try:
        yield
    except BaseException:
        if group is None:
            raise
        with group.round():  # This round stands in for the one that the engine would have opened.
            raise


def _describe(error: BaseException) -> tuple[int, bytes]:
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return code_of(error), text.encode(errors="backslashreplace")


def _results(
    sent: Tensors, received: list[_core.TensorSet], into: Sequence[Tensors] | None
) -> list[Tensors]:
    if into is not None:
        return list(into)
    arenas = [Arena(_core.Arena(each)) for each in received]
    lone = isinstance(sent, torch.Tensor)
    return [arena[""] if lone and list(arena) == [""] else arena for arena in arenas]
