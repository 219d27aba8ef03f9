"""Keeps the CUDA graphs of `torch.compile` away from a streamed model's tensors.

Inductor knows a weight by its address alone, and a replay gives backward the weight that the
recording saved. Blocks that share a slot share an address, so that could be another block's weight.
A replay would also hide an edit of a weight from the streamer.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._common.errors import InvalidArgumentError

_OPTION = "triton.cudagraphs"


@contextlib.contextmanager
def without_cuda_graphs(output: Any, graph: Any) -> Iterator[None]:
    """Surrounds the call of the backend for Dynamo's `output`. Dynamo holds its lock meanwhile."""
    from torch._inductor import config

    if getattr(output.compiler_fn, "__name__", "") == "cudagraphs":
        raise InvalidArgumentError(
            'the backend "cudagraphs" cannot run a streamed model, whose blocks share addresses '
            "(use another backend, or capture the pass with `torch.cuda.graph`)"
        )
    graph.meta.pop("cudagraph_annotation", None)
    # The backend sets the option itself from its `mode`, and only a forced value outranks that.
    settings: Any = config
    entry = settings._config[_OPTION]
    with settings.patch({_OPTION: False}):
        forced, entry.env_value_force = entry.env_value_force, False
        try:
            yield
        finally:
            entry.env_value_force = forced
