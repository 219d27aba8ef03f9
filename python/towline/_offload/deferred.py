"""Defers weight gradients to a queue, so that they can be computed while a block is fetched."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _core
from .._common import arguments
from .._common.errors import InvalidArgumentError

_Module = TypeVar("_Module", bound=torch.nn.Module)
_CONV1D_MODULE = "transformers.pytorch_utils"
_this_thread = threading.local()


def _run_piece(work: Callable[[], object]) -> None:
    was_working, _this_thread.is_working = getattr(_this_thread, "is_working", False), True
    try:
        work()
    finally:
        _this_thread.is_working = was_working


def _check_gradients(optimizer: torch.optim.Optimizer) -> None:
    weights = (each for group in optimizer.param_groups for each in group["params"])
    if any(map(_core.awaits_gradient, weights)):
        raise InvalidArgumentError(
            "a weight's gradient is still in a WorkQueue (call its `drain` after backward, before "
            "the gradients are unscaled, clipped or used for a step)"
        )


@_disable_dynamo
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """Refuses a step that would miss gradients. Draining here would be too late for a scaler."""
    # A step that runs from the queue, or during backward, already has the gradients that it needs.
    if getattr(_this_thread, "is_working", False) or torch._C._current_graph_task_id() != -1:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _check_gradients(optimizer)
        return None

    def checked() -> Any:
        loss = closure()
        _check_gradients(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], checked, *args[2:]), kwargs
    return args, kwargs | {"closure": checked}


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _linear(layer: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_dynamo_compiling():  # A graph's backward makes all its gradients at once.
        return torch.nn.functional.linear(inputs, weight, layer.bias)
    _watch_optimizers()
    return _core.deferred_linear(inputs, weight, layer.bias, layer.queue._core)


class WorkQueue:
    """A queue of deferred work. Pieces run in the order that they were put, and one at a time.

    A piece that raises is dropped, and the call that ran it raises its error. The rest stay queued.
    """

    def __init__(self, capacity: int = 16, *, enabled: bool = True) -> None:
        self.capacity = arguments.whole_number(capacity, "capacity", least=1)
        self._core = _core.WorkQueue(self.capacity, bool(enabled))

    @property
    def enabled(self) -> bool:
        """Whether work is deferred. Setting this at any time leaves queued work as it is."""
        return self._core.enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._core.enabled = bool(value)

    def put(self, work: Callable[[], object]) -> None:
        """Queues `work`. A full queue runs its oldest piece, and a disabled one runs them all."""
        if not callable(work):
            raise InvalidArgumentError(f"work is a function of no arguments, not {work!r}")
        self._core.put(functools.partial(_run_piece, work))

    def run_next(self) -> bool:
        """Runs the oldest piece. Returns false if there was none."""
        return self._core.run_next()

    def drain(self) -> None:
        """Runs every piece. Call it before anything reads the gradients, or an optimiser raises."""
        self._core.drain()

    def empty(self) -> bool:
        return len(self) == 0

    def __len__(self) -> int:
        return self._core.size()

    def __deepcopy__(self, memo: object) -> "WorkQueue":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the queue's settings, but not its work."""
        return WorkQueue, (self.capacity,), self.enabled

    def __setstate__(self, enabled: bool) -> None:
        self.enabled = enabled

    def __repr__(self) -> str:
        return f"<towline.WorkQueue with {len(self)} of {self.capacity}>"


class DeferredLinear(torch.nn.Linear):
    """A linear layer whose backward leaves the weight's gradient in `queue`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: arguments.Device | None = None,
        dtype: torch.dtype | None = None,
        *,
        queue: WorkQueue,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        arguments.check_instance(queue, WorkQueue)
        self.queue = queue

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _linear(self, input, self.weight)

    @staticmethod
    def convert(model: _Module, queue: WorkQueue) -> _Module:
        """Makes each `nn.Linear` and transformers `Conv1D` in `model` defer, in place."""
        arguments.check_instance(queue, WorkQueue)
        arguments.check_module(model)
        for module in model.modules():
            kind = type(module)
            if kind is torch.nn.Linear:
                module.__class__ = DeferredLinear
            elif (kind.__module__, kind.__name__) == (_CONV1D_MODULE, "Conv1D"):
                module.__class__ = _deferred_conv1d()
            if type(module).__module__ == __name__:
                module.queue = queue  # type: ignore[assignment]
        return model


@functools.cache
def _deferred_conv1d() -> type[torch.nn.Module]:
    """Makes a subclass of `Conv1D`, since transformers initialises layers by their type."""

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return _linear(self, x, self.weight.t())

    base = importlib.import_module(_CONV1D_MODULE).Conv1D
    return type("DeferredConv1D", (base,), {"forward": forward, "__module__": __name__})


def __getattr__(name: str) -> type[torch.nn.Module]:
    """Lets a pickle find `DeferredConv1D`, which is made on first use."""
    if name != "DeferredConv1D":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _deferred_conv1d()
