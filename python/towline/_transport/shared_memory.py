"""Refuses to move a storage to shared memory while a grant or a transfer uses its memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _core
from .._common.errors import InvalidArgumentError


def _refusing(share: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(share)
    def checked(storage: torch.UntypedStorage, *arguments: Any, **options: Any) -> Any:
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if _core.is_borrowed(whole) and not storage.is_shared():
            raise InvalidArgumentError(
                "cannot move a tensor to shared memory while a grant or a transfer holds it, "
                "since peers would go on with the old memory (call share_memory_() before "
                "exposing it, or revoke the grant)"
            )
        return share(storage, *arguments, **options)

    return checked


@functools.cache
def refuse_moves_of_borrowed_storages() -> None:
    """Patches the two methods that `share_memory_` and sending a tensor to a process use."""
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(torch.UntypedStorage, name, _refusing(getattr(torch.UntypedStorage, name)))
