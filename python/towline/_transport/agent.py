"""Wraps the transport's agents, grants and peers, and checks the arguments of their calls."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from .. import _core
from .._common import arguments
from .._common.closing import Closing, close_at_exit
from .._common.errors import InvalidArgumentError
from .._storage.arena import Tensors, as_dict, borrow, borrowable
from .._storage.views import note_writer, writers
from .shared_memory import refuse_moves_of_borrowed_storages

Rows = Sequence[int] | torch.Tensor
Setting = str | int | float | Path | None


def settings(options: Mapping[str, Setting]) -> dict[str, str]:
    if options.get("token") is not None:
        arguments.text(options["token"], "the token")
    return {name: str(value) for name, value in options.items() if value is not None}


class Grant:
    """Memory that peers can reach, until it is revoked, its `with` ends or its agent closes."""

    def __init__(self, agent: "Agent", name: str, core: _core.Grant, writable: bool) -> None:
        self._is_writable = writable
        self._agent = agent
        self._core = core
        self.name = name

    def revoke(self) -> None:
        """Once this returns, no peer writes to the memory, and the name is free."""
        self._core.revoke()
        if self._is_writable:
            self._is_writable = False
            writers.get(self._agent, {}).pop(self.name, None)

    def __enter__(self) -> "Grant":
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()


def _prepare_options(
    remote_rows: Rows | None, local_rows: Rows | None, dim: int, urgent: bool | None, checksum: bool
) -> _core.PrepareOptions | None:
    whole = remote_rows is None and local_rows is None and type(dim) is int and not dim
    if whole and urgent is None and not checksum:
        return None
    return _core.PrepareOptions(
        arguments.rows(remote_rows, "remote_rows"),
        arguments.rows(local_rows, "local_rows"),
        arguments.whole_number(dim, "dim", least=-64),
        None if urgent is None else bool(urgent),
        bool(checksum),
    )


def _run_options(
    notice: bytes | None, after: _core.Event | None, timeout: float | None
) -> tuple[bytes | None, _core.Event | None, float | None]:
    if notice is None and after is None and timeout is None:
        return None, None, None
    if not isinstance(notice, bytes | bytearray | None):
        raise InvalidArgumentError(f"a notice is bytes, not {type(notice).__name__}")
    return notice, arguments.after(after), arguments.seconds(timeout)


def _name(name: str) -> str:
    return name if type(name) is str and name.isascii() else arguments.text(name, "a grant's name")


class Prepared:
    """A transfer that has been planned once, to be run many times. It holds its tensors."""

    def __init__(self, peer: "Peer", core: _core.Prepared) -> None:
        self._peer = peer
        self._core = core

    def run(
        self,
        *,
        notice: bytes | None = None,
        after: _core.Event | None = None,
        timeout: float | None = None,
    ) -> _core.Transfer:
        """Starts one run. See `Peer.read`."""
        return self._core.run(*_run_options(notice, after, timeout))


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
        """The backend that is in use now, such as `shm`, `verbs` or `tcp`."""
        return self._core.backend

    @property
    def route(self) -> str:
        """The devices or sockets in use now, and why any better backend is not."""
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
        urgent: bool | None = None,
        checksum: bool = False,
    ) -> _core.Transfer:
        """Starts filling each tensor of `into` from the same-named one in the grant `name`.

        With rows, only `remote_rows[i]` moves, to `local_rows[i]`, counted along `dim`. Nothing
        moves before `after` has ended. The peer gets `notice` once the data has landed. `timeout`
        is the deadline in seconds. What the peer refuses is raised by the transfer's `wait`.

        An `urgent` transfer passes the others; by default, those of up to 4 MiB are. With
        `checksum`, both sides' bytes are compared at the end, and a difference is a ChecksumError.

        With CUDA tensors, it also waits for the work that the current stream has now.
        """
        whole = remote_rows is None and local_rows is None and type(dim) is int and not dim
        at_once = notice is None and after is None and timeout is None
        if whole and at_once and urgent is None and not checksum:
            return self._core.start_plain(False, _name(name), borrowable(into))
        options = _prepare_options(remote_rows, local_rows, dim, urgent, checksum)
        return self._core.start(
            False, _name(name), borrowable(into), options, *_run_options(notice, after, timeout)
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
        urgent: bool | None = None,
        checksum: bool = False,
    ) -> _core.Transfer:
        """Starts copying each tensor to the same-named one in a writable grant. See `read`."""
        whole = remote_rows is None and local_rows is None and type(dim) is int and not dim
        at_once = notice is None and after is None and timeout is None
        if whole and at_once and urgent is None and not checksum:
            return self._core.start_plain(True, _name(name), borrowable(tensors))
        options = _prepare_options(remote_rows, local_rows, dim, urgent, checksum)
        return self._core.start(
            True, _name(name), borrowable(tensors), options, *_run_options(notice, after, timeout)
        )

    def prepare_read(
        self,
        name: str,
        into: Tensors,
        *,
        remote_rows: Rows | None = None,
        local_rows: Rows | None = None,
        dim: int = 0,
        urgent: bool | None = None,
        checksum: bool = False,
    ) -> Prepared:
        """Plans a `read`. This waits for the peer, and raises if the peer refuses."""
        options = _prepare_options(remote_rows, local_rows, dim, urgent, checksum)
        prepared = Prepared(self, self._core.prepare(False, _name(name), borrow(into), options))
        note_writer(prepared, name, as_dict(into).values())
        return prepared

    def prepare_write(
        self,
        name: str,
        tensors: Tensors,
        *,
        remote_rows: Rows | None = None,
        local_rows: Rows | None = None,
        dim: int = 0,
        urgent: bool | None = None,
        checksum: bool = False,
    ) -> Prepared:
        """Plans a `write`. Each run sends what the tensors hold at the time."""
        options = _prepare_options(remote_rows, local_rows, dim, urgent, checksum)
        return Prepared(self, self._core.prepare(True, _name(name), borrow(tensors), options))

    def close(self) -> None:
        """Fails the transfers under way and disconnects."""
        self._core.close()

    def __repr__(self) -> str:
        return f"<towline.Peer {self.address} over {self.route}>"


class Agent(Closing):
    """A process's end of the transport.

    With `listen=None`, the agent only dials. `options` are the transport's other settings, by name.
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
        self._core = _core.Agent(settings(options))
        close_at_exit(self._core)
        refuse_moves_of_borrowed_storages()

    @property
    def address(self) -> str:
        """The address that peers pass to `connect`."""
        return self._core.address

    def expose(self, name: str, tensors: Tensors, writable: bool = False) -> Grant:
        """Lets peers read `tensors`, and write them if `writable`. Resizing them is refused."""
        core = self._core.expose(_name(name), borrow(tensors), writable)
        if writable:
            note_writer(self, name, as_dict(tensors).values())
        return Grant(self, name, core, writable)

    def connect(self, address: str) -> Peer:
        return Peer(self, self._core.connect(arguments.text(address, "an address")))

    def next_notice(self, timeout: float | None = None) -> bytes:
        """Returns the oldest notice from a peer's transfer. Raises TimeoutError if none comes."""
        return self._core.next_notice(arguments.seconds(timeout))

    def stats(self) -> dict[str, int]:
        """Returns the agent's counters, which run from its start."""
        return self._core.stats()

    def close(self) -> None:
        """Fails the transfers under way, revokes every grant and disconnects."""
        self._core.close()
        writers.pop(self, None)

    def __repr__(self) -> str:
        return f"<towline.Agent {self.address or 'that only dials'}>"
