"""Defines module hooks that a copy or a pickle of the model leaves out."""

import functools
import itertools
from typing import Any

from torch.utils.hooks import RemovableHandle


def no_hook(*_: object) -> None:
    """Replaces a `TransientHook` in a copy of the model. Pickles name it, so it must stay here."""


class TransientHook(functools.partial[None]):
    """A hook that becomes `no_hook` when the model is copied or pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (no_hook,)


def surround(module: Any, before: Any, after: Any, *leading: object) -> list[RemovableHandle]:
    """Adds hooks that run before and after the module's other hooks, which may use its weights.

    Each function gets `leading` before PyTorch's arguments, and `after` runs on an error too.
    """
    first = module.register_forward_pre_hook(TransientHook(before, *leading), prepend=True)
    last = module.register_forward_hook(TransientHook(after, *leading), always_call=True)
    # Dynamo checks the key of a hook that is always called. PyTorch's keys never repeat, so every
    # model would need a graph of its own.
    key = next(each for each in itertools.count(-1, -1) if each not in module._forward_hooks)
    for hooks in (module._forward_hooks, module._forward_hooks_always_called):
        hooks[key] = hooks.pop(last.id)
    last.id = key
    return [first, last]
