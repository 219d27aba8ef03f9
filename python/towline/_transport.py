"""Agents, grants and peers."""

import atexit
import weakref
from collections.abc import Sequence
from typing import TypeVar

import torch

from . import _arguments, _core
from ._arena import Tensors, borrow, borrow_values
from ._errors import InvalidArgumentError

Rows = Sequence[int] | torch.Tensor
Setting = str | int | float | None
_Self = TypeVar("_Self", bound="Closing")

_open_agents: "weakref.WeakSet[_core.Agent]" = weakref.WeakSet()


@atexit.register
def _close_agents() -> None:
    # Transport threads may need the interpreter to free a tensor, so they must end before it does.
    for agent in list(_open_agents):
        agent.close()


class Closing:
    """A `with` block that closes the object when it ends."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Grant:
    """Memory that peers can reach, until it is revoked, its `with` ends or its agent closes."""

    def __init__(self, agent: "Agent", name: str, core: _core.Grant) -> None:
        self._agent = agent
        self._core = core
        self.name = name

    def revoke(self) -> None:
        """Once this returns, no peer writes to the memory, and the name is free."""
        self._core.revoke()

    def __enter__(self) -> "Grant":
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()


class Peer(Closing):
    """A connection to another agent."""

    def __init__(self, agent: "Agent", core: _core.Peer) -> None:
        self._agent = agent
        self._core = core

    @property
    def address(self) -> str:
        return self._core.address

    @property
    def backend(self) -> str:
        """`verbs` or `tcp`."""
        return self._core.backend

    @property
    def route(self) -> str:
        """The device or sockets in use, and why any better backend was passed over."""
        return self._core.route

    def read(
        self,
        name: str,
        into: Tensors,
        *,
        remote_rows: Rows | None = None,
        local_rows: Rows | None = None,
        dim: int = 0,
        notice: bytes | None = None,
        after: _core.Event | None = None,
        timeout: float | None = None,
    ) -> _core.Transfer:
        """Starts filling each tensor of `into` from its namesake in the peer's grant `name`.

        With rows, only `remote_rows[i]` moves, to `local_rows[i]`, counted along `dim`. Nothing
        moves before `after` has ended. The peer gets `notice` once the data has landed. `timeout`
        is the deadline in seconds. What the peer refuses is raised by the transfer's `wait`.
        """
        return self._start(
            False, name, borrow(into), remote_rows, local_rows, dim, notice, after, timeout
        )

    def write(
        self,
        name: str,
        tensors: Tensors,
        *,
        remote_rows: Rows | None = None,
        local_rows: Rows | None = None,
        dim: int = 0,
        notice: bytes | None = None,
        after: _core.Event | None = None,
        timeout: float | None = None,
    ) -> _core.Transfer:
        """Starts copying each tensor to its namesake in a writable grant. See `read`."""
        # Behind a gate the values may not be there yet, so they cannot be worked out now.
        source = borrow_values(tensors) if after is None else borrow(tensors)
        return self._start(True, name, source, remote_rows, local_rows, dim, notice, after, timeout)

    def _start(
        self,
        write: bool,
        name: str,
        tensors: _core.TensorSet,
        remote_rows: Rows | None,
        local_rows: Rows | None,
        dim: int,
        notice: bytes | None,
        after: _core.Event | None,
        timeout: float | None,
    ) -> _core.Transfer:
        if not isinstance(notice, bytes | bytearray | None):
            raise InvalidArgumentError(f"a notice is bytes, not {type(notice).__name__}")
        if not isinstance(after, _core.Event | None):
            raise InvalidArgumentError(f"`after` is a towline.Event, not {type(after).__name__}")
        return self._core.start(
            write,
            _arguments.text(name, "a grant's name"),
            tensors,
            _arguments.rows(remote_rows, "remote_rows"),
            _arguments.rows(local_rows, "local_rows"),
            _arguments.whole_number(dim, "dim", least=-64),
            notice,
            after,
            _arguments.seconds(timeout),
        )

    def close(self) -> None:
        """Fails the transfers under way and disconnects."""
        self._core.close()

    def __repr__(self) -> str:
        return f"<towline.Peer {self.address} over {self.route}>"


class Agent(Closing):
    """A process's end of the transport.

    With `listen=None` it only dials. `options` are the transport's other settings, by name.
    """

    def __init__(
        self,
        listen: str | None = "127.0.0.1:0",
        backend: str = "auto",
        *,
        advertise: str | None = None,
        token: str | None = None,
        **options: Setting,
    ) -> None:
        options.update(listen=listen or "", backend=backend, advertise=advertise, token=token)
        if token is not None:
            _arguments.text(token, "the token")
        self._core = _core.Agent({k: str(v) for k, v in options.items() if v is not None})
        _open_agents.add(self._core)

    @property
    def address(self) -> str:
        """What peers pass to `connect`."""
        return self._core.address

    def expose(self, name: str, tensors: Tensors, writable: bool = False) -> Grant:
        """Lets peers read `tensors`, and write them if `writable`. Resizing them is refused."""
        _arguments.text(name, "a grant's name")
        return Grant(self, name, self._core.expose(name, borrow(tensors), writable))

    def connect(self, address: str) -> Peer:
        return Peer(self, self._core.connect(_arguments.text(address, "an address")))

    def next_notice(self, timeout: float | None = None) -> bytes:
        """The oldest notice that a peer's transfer left. Raises TimeoutError if none comes."""
        return self._core.next_notice(_arguments.seconds(timeout))

    def stats(self) -> dict[str, int]:
        """Counts since the agent started."""
        return self._core.stats()

    def close(self) -> None:
        """Fails the transfers under way, revokes every grant and disconnects."""
        self._core.close()

    def __repr__(self) -> str:
        return f"<towline.Agent {self.address or 'that only dials'}>"
