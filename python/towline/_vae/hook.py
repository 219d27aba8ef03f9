"""Replaces a method of one object, in a way that other libraries' hooks can wrap."""

import sys
from collections.abc import Callable
from typing import Any

import torch


class Hook:
    """Replaces one object's method with `body`, whose first argument is the original method."""

    def __init__(self, target: object, name: str, body: Callable[..., Any]) -> None:
        self._slots, self._name, self._body = vars(target), name, body
        self._was_own = name in self._slots
        self.__wrapped__ = getattr(target, name)
        self.active = True
        self._slots[name] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not self.active:
            return self.__wrapped__(*arguments, **options)
        # A compiled caller must not trace the body. Dynamo is not imported here, as that takes
        # seconds.
        body = torch.compiler.disable(self._body) if "torch._dynamo" in sys.modules else self._body
        return body(self.__wrapped__, *arguments, **options)

    def remove(self) -> None:
        # If another library has wrapped the hook since, the hook stays and passes calls on.
        self.active = False
        if self._slots.get(self._name) is not self:
            return
        if self._was_own:
            self._slots[self._name] = self.__wrapped__
        else:
            del self._slots[self._name]
