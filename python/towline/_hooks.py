"""Hooks that a copy or a pickle of the model does without."""

import functools
from typing import Any


def no_hook(*_: object) -> None:
    """What a hook of ours is in a copy of the model. Pickles name it, so it must stay here."""


class Hook(functools.partial[None]):
    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (no_hook,)
