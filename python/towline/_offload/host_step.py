"""Runs the step of PyTorch's optimisers on the CPU, for parameters whose gradients go to the host.

The optimiser's own code does the arithmetic. It runs on a shallow copy of the optimiser, whose
groups hold CPU tensors in place of the parameters. Neither the optimiser's groups nor the model's
parameters are rebound, so a step that raises leaves nothing to undo.
"""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from .. import _core
from .._common.errors import InvalidArgumentError

# LBFGS runs the model in the middle of its step, and Muon's matrix products need the device.
_DEVICE_STEPS = ("torch.optim.lbfgs", "torch.optim._muon")
# This is the key of a `_HostStep` among an optimiser's hooks. PyTorch's own keys count from 0.
_HOOK_KEY = -1
_HOOKS = "_optimizer_step_pre_hooks"


@functools.cache
def watch_optimizers() -> None:
    """Watches every optimiser in the process. Those of other models are left as they are."""
    register_optimizer_step_pre_hook(_hook_last)
    # A resumed optimiser loads its state before its first step, and no global hook sees that.
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        with _loading_to_host(self):
            load(self, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
    get_state = Optimizer.__getstate__

    # A copy's parameters are not streamed, so it needs the hook, which moves its state to them.
    @functools.wraps(get_state)
    def with_hook(self: Optimizer) -> dict[str, Any]:
        hook = vars(self).get(_HOOKS, {}).get(_HOOK_KEY)
        if hook is None or all(each.is_cpu for each in hook.on_host):
            return get_state(self)
        return get_state(self) | {_HOOKS: collections.OrderedDict({_HOOK_KEY: hook})}

    Optimizer.__getstate__ = with_hook  # type: ignore[method-assign]


def _stepped_on_host(optimizer: Optimizer) -> dict[torch.Tensor, _core.HostCopies]:
    """Returns the optimiser's parameters that step on the CPU, each with its model's memory."""
    # Another library's step may have kernels for the GPU alone.
    module = type(optimizer).step.__module__
    if not module.startswith("torch.optim.") or module in _DEVICE_STEPS:
        return {}
    return {
        parameter: hook
        for group in optimizer.param_groups
        if not (group.get("capturable") or group.get("differentiable"))
        for parameter in group["params"]
        for hook in (parameter._post_accumulate_grad_hooks or {}).values()
        if isinstance(hook, _core.HostCopies)
    }


@_disable_dynamo
def _hook_last(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    """Puts a `_HostStep` after the optimiser's hooks, which run next and may change gradients."""
    if _stepped_on_host(optimizer):
        _HostStep.of(optimizer)


class _HostStep:
    """The last of one optimiser's hooks before a step. It steps what is to step on the CPU.

    Pickles of optimisers name this class, so it must stay here.
    """

    def __init__(self, kind: type[Optimizer]) -> None:
        # These are the parameters whose state has been put in host memory.
        self.on_host: set[torch.Tensor] = set()
        # This is one object for all steps, since a compiled step is compiled for each optimiser.
        self._others = object.__new__(kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return _HostStep, (type(self._others),), {"on_host": self.on_host}

    @classmethod
    def of(cls, optimizer: Optimizer) -> "_HostStep":
        hooks: Any = optimizer._optimizer_step_pre_hooks
        hook: _HostStep = hooks.pop(_HOOK_KEY, None) or cls(type(optimizer))
        hooks[_HOOK_KEY] = hook
        return hook

    @_disable_dynamo
    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Returns arguments with which the optimiser's `step` steps only the other parameters."""
        hosted = _stepped_on_host(optimizer)
        self._return_state(optimizer, self.on_host - hosted.keys())
        if not hosted:
            vars(self._others).clear()
            return args, kwargs
        if any(each.is_cuda for each in hosted) and torch.cuda.is_current_stream_capturing():
            raise InvalidArgumentError(
                f"{type(optimizer).__name__} steps a streamed model on the CPU, so a CUDA graph "
                'cannot capture its step (set `group["capturable"] = True` in each of its '
                "`param_groups` before the warm-up, or step outside the graph)"
            )
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            args, kwargs = (args[0], lambda: loss), {}
        stepping = {each: copies for each, copies in hosted.items() if each.grad is not None}
        self.on_host.update(stepping)
        # PyTorch marks the wrapper that runs the hooks, and any wrapper around it copies the mark.
        step = inspect.unwrap(type(optimizer).step, stop=lambda each: not hasattr(each, "hooked"))
        with _on_cpu(stepping) as stand_ins, _cpu_optimizer(optimizer, stand_ins) as on_cpu:
            step(on_cpu)
        _imitate(self._others, optimizer, lambda own: [each for each in own if each not in hosted])
        return (self._others, *args[1:]), kwargs

    def _return_state(self, optimizer: Optimizer, parameters: set[torch.Tensor]) -> None:
        """Moves state to the device of parameters that step there again, as after `detach`."""
        for group in optimizer.param_groups if parameters else ():
            for parameter in parameters.intersection(group["params"]):
                _move_state(optimizer.state.get(parameter, {}), group, parameter.device)
        self.on_host -= parameters


def _move_state(state: dict[str, Any], group: Mapping[str, Any], device: torch.device) -> None:
    """Moves one parameter's state by the rule of `Optimizer.load_state_dict`."""
    counts_on_device = group.get("fused") or group.get("capturable")
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and (key != "step" or counts_on_device):
            state[key] = value.to(device)


@contextlib.contextmanager
def _on_cpu(
    parameters: Mapping[torch.Tensor, _core.HostCopies],
) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """Yields a CPU tensor with a gradient for each parameter, which then takes its new values."""
    by_model = collections.defaultdict(list)
    for parameter, copies in parameters.items():
        by_model[copies].append(parameter)
    stand_ins = {}
    for copies, own in by_model.items():
        gradients: list[Any] = [each.grad for each in own]
        views = copies.views(
            own + [g if _core.is_in_host_memory(g) else g.cpu() for g in gradients]
        )
        for parameter, weight, gradient in zip(own, views, views[len(own) :], strict=False):
            weight.grad_dtype = None
            weight.grad = gradient
            stand_ins[parameter] = weight
    try:
        yield stand_ins
    finally:
        for parameter, weight in stand_ins.items():
            if _core.is_in_host_memory(parameter):
                torch.autograd.graph.increment_version(parameter)
            else:
                parameter.detach().copy_(weight, non_blocking=True)


@contextlib.contextmanager
def _cpu_optimizer(
    optimizer: Optimizer, stand_ins: Mapping[torch.Tensor, torch.Tensor]
) -> Iterator[Optimizer]:
    """Yields an optimiser of the stand-ins, which has their parameters' state."""
    on_cpu = object.__new__(type(optimizer))
    _imitate(on_cpu, optimizer, lambda own: [stand_ins[p] for p in own if p in stand_ins])
    on_cpu.state = collections.defaultdict(dict)
    # A GradScaler leaves its scale on the optimiser, and a learning rate may be a tensor.
    vars(on_cpu).update({k: v.cpu() for k, v in vars(on_cpu).items() if torch.is_tensor(v)})
    for group, copy in zip(optimizer.param_groups, on_cpu.param_groups, strict=True):
        settings = {key: value for key, value in group.items() if key != "params"}
        copy.update(tree_map_only(torch.Tensor, torch.Tensor.cpu, settings))
        for parameter in group["params"]:
            if parameter in stand_ins and parameter in optimizer.state:
                on_cpu.state[stand_ins[parameter]] = optimizer.state[parameter]
                _move_state(optimizer.state[parameter], group, torch.device("cpu"))
    try:
        yield on_cpu
    finally:
        optimizer.state.update(
            {k: on_cpu.state[v] for k, v in stand_ins.items() if v in on_cpu.state}
        )


def _imitate(
    copy: Optimizer,
    optimizer: Optimizer,
    choose: Callable[[list[torch.Tensor]], list[torch.Tensor]],
) -> None:
    """Makes `copy` a shallow copy of the optimiser, with what `choose` makes of each group."""
    # The hooks are left out, since they lead back to the copy, and would keep the state alive.
    copy.__dict__ = {k: v for k, v in vars(optimizer).items() if k != _HOOKS}
    copy.param_groups = [each | {"params": choose(each["params"])} for each in copy.param_groups]


@contextlib.contextmanager
def _loading_to_host(optimizer: Optimizer) -> Iterator[None]:
    """Shows `load_state_dict` CPU tensors, since it puts state on its parameter's device."""
    hosted = _stepped_on_host(optimizer)
    if not hosted:
        yield
        return
    stand_ins = {each: torch.empty(0, dtype=each.dtype, device="cpu") for each in hosted}
    parameters = {stand_in: each for each, stand_in in stand_ins.items()}

    def rebind(to: Mapping[torch.Tensor, torch.Tensor], *_: object) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [to.get(each, each) for each in group["params"]]
        state = {to.get(key, key): value for key, value in optimizer.state.items()}
        optimizer.state = collections.defaultdict(dict, state)

    # The program's own hooks run outside these two, and so see the parameters.
    with (
        optimizer.register_load_state_dict_pre_hook(functools.partial(rebind, stand_ins)),
        optimizer.register_load_state_dict_post_hook(functools.partial(rebind, parameters), True),
    ):
        try:
            yield
        finally:
            rebind(parameters)
    _HostStep.of(optimizer).on_host.update(hosted)
    # A move to the GPU would have copied the state, so that later steps left the caller's alone.
    for parameter in hosted.keys() & optimizer.state.keys():
        if not parameter.is_cpu:
            state = optimizer.state[parameter]
            state.update(tree_map_only(torch.Tensor, torch.clone, state))
