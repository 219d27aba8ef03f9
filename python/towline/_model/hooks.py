"""Hooks that a copy or a pickle of the model does without."""

import functools
from typing import Any

from torch.utils.hooks import RemovableHandle


def no_hook(*_: object) -> None:
    """What a hook of ours is in a copy of the model. Pickles name it, so it must stay here."""


class TransientHook(functools.partial[None]):
    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (no_hook,)


def surround(module: Any, before: Any, after: Any, *leading: object) -> list[RemovableHandle]:
    """Hooks a module's call outside its other hooks, which may use its weights.

    Each function gets `leading` before PyTorch's arguments, and `after` runs on an error too.
    """
    return [
        module.register_forward_pre_hook(TransientHook(before, *leading), prepend=True),
        module.register_forward_hook(TransientHook(after, *leading), always_call=True),
    ]
