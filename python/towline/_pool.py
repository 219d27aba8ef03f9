"""The client of a weight pool."""

import builtins
from typing import NamedTuple, TypeVar, overload

import torch

from . import _arguments, _core
from ._arena import Arena, Tensors, borrow_values
from ._arguments import Device
from ._errors import InvalidArgumentError
from ._model import state_of
from ._transport import Agent, Closing, Setting

_Into = TypeVar("_Into", bound=torch.nn.Module | Tensors)


class VersionInfo(NamedTuple):
    """One version of one name in a pool."""

    name: str
    version: int
    tensors: int
    nbytes: int


def _info(core: _core.VersionInfo) -> VersionInfo:
    return VersionInfo(core.name, core.version, core.tensors, core.nbytes)


def _identify(name: str, version: int | None) -> tuple[str, int | None]:
    number = None if version is None else _arguments.whole_number(version, "a version", least=1)
    return _arguments.text(name, "a name"), number


class Weights:
    """One version in a pool. The node keeps it while this lives, even if it is removed."""

    def __init__(self, pool: "Pool", core: _core.Weights) -> None:
        self._pool = pool
        self._core = core
        self.name, self.version, _, self.nbytes = _info(core.info)

    def __repr__(self) -> str:
        return f"<towline.Weights {self.name!r} version {self.version}>"


class Pool(Closing):
    """A client of the pool node at `address`. After a lost connection, the next call reconnects.

    It makes an agent of its own from `backend` and `options`, unless it is given one.
    """

    def __init__(
        self,
        address: str,
        backend: str = "auto",
        *,
        agent: Agent | None = None,
        token: str | None = None,
        **options: Setting,
    ) -> None:
        if agent is not None and (backend != "auto" or token is not None or options):
            raise InvalidArgumentError("give the backend and other options to the agent itself")
        self._owns_agent = agent is None
        self.agent = agent or Agent(None, backend, advertise=None, token=token, **options)
        self._core = _core.Pool(_arguments.text(address, "an address"), self.agent._core)

    @property
    def backend(self) -> str:
        """What moves the bytes: `shm`, `verbs`, `tcp` or `ucx`."""
        return self._core.peer().backend

    def publish(self, name: str, tensors: Tensors) -> int:
        """Copies `tensors` to the pool, whole or not at all, and returns the new version."""
        return self._core.publish(_arguments.text(name, "a name"), borrow_values(tensors)).version

    def open(self, name: str, version: int | None = None) -> Weights:
        """Pins `version`, or the one that is newest now."""
        return Weights(self, self._core.open(*_identify(name, version)))

    def __getitem__(self, name: str) -> Weights:
        return self.open(name)

    def __contains__(self, name: str) -> bool:
        return any(info.name == name for info in self.list())

    @overload
    def pull(
        self,
        name: str,
        version: int | None = None,
        *,
        into: None = None,
        device: Device | None = None,
        pinned: bool = False,
    ) -> Arena: ...
    @overload
    def pull(
        self,
        name: str,
        version: int | None = None,
        *,
        into: _Into,
        device: Device | None = None,
        pinned: bool = False,
    ) -> _Into: ...
    def pull(
        self,
        name: str,
        version: int | None = None,
        *,
        into: _Into | None = None,
        device: Device | None = None,
        pinned: bool = False,
    ) -> Arena | _Into:
        """Reads a version into a new arena, or in place into a module or a mapping.

        `device` and `pinned` place new memory: the arena, or that for tensors on `meta`. By default
        those go where the others are. A mismatch changes nothing; a transfer that fails leaves
        the values of `into` undefined.
        """
        where = _arguments.location_if_given(device, pinned)
        weights = self.open(name, version)._core
        if into is None:
            return Arena(_core.Arena(weights.pull(where or _arguments.location(None))))
        _core.load_into(weights, state_of(into), where)
        return into

    def list(self) -> builtins.list[VersionInfo]:
        """Every version, by name and then number."""
        return [_info(info) for info in self._core.list()]

    def remove(self, name: str, version: int | None = None) -> builtins.list[VersionInfo]:
        """Removes `version`, or all of the name's, and returns what went."""
        return [_info(info) for info in self._core.remove(*_identify(name, version))]

    def close(self) -> None:
        """Closes the pool's own agent. With an agent that was given, it does nothing."""
        if self._owns_agent:
            self.agent.close()
