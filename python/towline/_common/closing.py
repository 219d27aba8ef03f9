"""Closes Towline's objects when a `with` block ends, and when the interpreter exits.

The classes that wrap an agent, a pool, a group or a cache use this module. The exit handler runs on
the main thread.
"""

import atexit
import weakref
from typing import Protocol, TypeVar

_Self = TypeVar("_Self", bound="Closing")


class _Closable(Protocol):
    def close(self) -> None: ...


_to_close: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def close_at_exit(core: _Closable) -> None:
    """Closes `core` at exit, since transport threads may need the interpreter to free a tensor."""
    _to_close.add(core)


@atexit.register
def _close_all() -> None:
    for core in list(_to_close):
        core.close()


class Closing:
    """A base class that makes a `with` block call `close` when it ends."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
