"""Lets asyncio await events and blocking calls. Importing it adds those methods to `Event`.

An event needs no thread: the thread that ends it wakes the loop through a descriptor. A cancelled
await stops the work behind it, and goes on waiting until that work has ended.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from .. import _core
from .._common.errors import TimeoutError
from .._core import Event, KvOffer, KvPull, Transfer

_Result = TypeVar("_Result")
_Steps = Generator[Any, None, None]


class _Watcher:
    """Wakes the tasks of one loop when their events end. It lives until the loop closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._ended = _core.EndedEvents()
        self._new_keys = itertools.count()
        # An event is watched once, however many awaits of it are cancelled.
        self._keys: weakref.WeakKeyDictionary[Event, int] = weakref.WeakKeyDictionary()
        self._waiters: dict[int, set[asyncio.Future[None]]] = {}
        loop.add_reader(self._ended.fileno(), self._wake)

    def wait(self, event: Event) -> _Steps:
        if event not in self._keys:
            key = next(self._new_keys)
            self._ended.watch(event, key)
            self._keys[event] = key
        key, waiter = self._keys[event], self._loop.create_future()
        waiters = self._waiters.setdefault(key, set())
        waiters.add(waiter)
        try:
            yield from waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[key]

    def _wake(self) -> None:
        for key in self._ended.take():
            for waiter in self._waiters.get(key, ()):
                if not waiter.done():
                    waiter.set_result(None)


_watchers: weakref.WeakValueDictionary[int, _Watcher] = weakref.WeakValueDictionary()
_pulls_of_layers: weakref.WeakKeyDictionary[Event, KvPull] = weakref.WeakKeyDictionary()


def _until_ended(event: Event) -> _Steps:
    if not event.done():
        loop = asyncio.get_running_loop()
        watcher = _watchers.get(id(loop)) or _watchers.setdefault(id(loop), _Watcher(loop))
        yield from watcher.wait(event)


def _outlast_cancellations(event: Event) -> _Steps:
    while not event.done():
        with contextlib.suppress(asyncio.CancelledError):
            yield from _until_ended(event)


def _await_event(event: Event, thrown: BaseException | None = None) -> _Steps:
    try:
        if thrown is not None:
            raise thrown
        if not event.done():
            with contextlib.suppress(TimeoutError):
                Event.wait(event, 0)  # This refuses a transfer that a forked child has inherited.
            yield from _until_ended(event)
    except BaseException as error:
        work = _pulls_of_layers.get(event, event)
        try:
            if isinstance(work, Transfer) and isinstance(error, asyncio.CancelledError):
                work.request_stop()
                yield from _outlast_cancellations(work)
        finally:
            # This blocks only if the task can await no more, as when its loop has closed.
            if isinstance(work, Transfer | KvOffer):
                work.cancel()
        raise
    event.wait()


def _throw(self: Event, error: BaseException | None) -> Any:
    """Takes the next step of a task whose coroutine is the event itself.

    `wait_for` and `gather` would wrap a mere awaitable in a coroutine. If they cancelled that
    before its first step, the event would never hear of it, and its transfer would go on writing.
    """
    task: Any = asyncio.current_task()
    if not hasattr(task, "towline_steps"):
        task.towline_steps, error = _await_event(self, error), None
    steps: _Steps = task.towline_steps
    return next(steps) if error is None else steps.throw(error)


def _send(self: Event, value: None) -> Any:
    return _throw(self, None)


def _layer(self: KvPull, index: int) -> Event:
    """Returns an event that ends when that layer has arrived."""
    event = _get_layer(self, index)
    _pulls_of_layers[event] = self
    return event


_get_layer = KvPull.layer
for _owner, _name, _method in [
    (Event, "__await__", _await_event),
    (Event, "send", _send),
    (Event, "throw", _throw),
    (KvPull, "layer", _layer),
]:
    setattr(_owner, _name, _method)
Coroutine.register(Event)


class _Call(threading.Thread):
    """A thread that makes one blocking call, which `stop` interrupts."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="towline-await", daemon=True)
        self._work = work
        self.stop, self.ended = Event(), Event()
        self.outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run(self) -> None:
        try:
            self.outcome.set_result(_core.call_until(self.stop, self._work))
        except BaseException as error:
            self.outcome.set_exception(error)
        self.ended.set()


@types.coroutine
def in_thread(work: Callable[[], _Result]) -> Generator[Any, None, _Result]:
    """Awaits `work` on a thread of its own. A cancellation interrupts its waits in Towline."""
    call = _Call(work)
    call.start()
    try:
        yield from _until_ended(call.ended)
    except asyncio.CancelledError:
        call.stop.set()
        yield from _outlast_cancellations(call.ended)
        raise
    else:
        result: _Result = call.outcome.result()
        return result
    finally:
        call.stop.set()
        # An exception's traceback would otherwise keep what the call returned, such as a pin.
        del call


@atexit.register
def _stop_calls() -> None:
    """Ends the calls of loops that have stopped, since a thread cannot outlive the interpreter."""
    calls = [thread for thread in threading.enumerate() if isinstance(thread, _Call)]
    for call in calls:
        call.stop.set()
    for call in calls:
        call.join()
