"""Runs a graph that has been cut: its compiled pieces, and the streamer's calls between them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from .. import _core
from .block_hooks import StreamedBlock


@dataclasses.dataclass
class BlockRun:
    block: StreamedBlock
    # The streamer finds the block's part of the autograd graph from these.
    results: list[object]


@dataclasses.dataclass
class Step:
    """One call, which gets the blocks that are running and then the values of `inputs`."""

    call: Callable[..., Sequence[object]]
    inputs: list[str]
    outputs: list[str]
    switches_mode: bool = False
    # No later step reads these values.
    dropped: list[str] = dataclasses.field(default_factory=list)


class Program:
    """Takes the place of the compiled graph. Values are known by the names of their nodes."""

    def __init__(self, inputs: list[str], steps: list[Step], output: str) -> None:
        self._inputs, self._steps, self._output = inputs, steps, output
        needed = {output}
        for step in reversed(steps):
            step.dropped = list({*step.inputs, *step.outputs} - needed)
            needed.update(step.inputs)

    def __call__(self, *inputs: object) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        running: list[BlockRun] = []
        steps = iter(self._steps)
        try:
            for step in steps:
                _run_step(step, running, values)
        except BaseException:
            # The remaining switches close every `no_grad` or `autocast` that is open.
            for step in steps:
                if step.switches_mode:
                    _run_step(step, running, values)
            while running:
                running.pop().block.leave(None, None, None)
            raise
        return values[self._output]


def _run_step(step: Step, running: list[BlockRun], values: dict[str, object]) -> None:
    results = step.call(running, *[values[name] for name in step.inputs])
    values.update(zip(step.outputs, results, strict=True))
    for name in step.dropped:
        del values[name]


def enter(running: list[BlockRun], token: torch.Tensor) -> tuple[()]:
    block = StreamedBlock.by_token[id(token)]
    block.has_run_in_graph = True
    block.enter(None, None)
    running.append(BlockRun(block, []))
    return ()


def leave(running: list[BlockRun], token: torch.Tensor) -> tuple[()]:
    results = running.pop().results if running else None
    StreamedBlock.by_token[id(token)].leave(None, None, results)
    return ()


def run_checkpoint(body: Program, _running: object, *inputs: object) -> Sequence[Any]:
    """Runs a checkpoint of several blocks, whose recomputation must stream them again."""
    return [checkpoint(body, *inputs, use_reentrant=False)]


class Piece:
    """A compiled part of a graph, which every block that computes the same thing shares."""

    def __init__(
        self,
        compiled: Callable[..., Sequence[Any]],
        tensors: list[int],
        written: list[int] | None,
        symbols: dict[Any, int],
        strides: dict[int, tuple[Any, ...]],
    ) -> None:
        """Inputs and outputs are given by their positions.

        `tensors` are the inputs that are tensors, and `written` those that the piece may change, or
        None if that is not known. `symbols` are the inputs that give each symbol's value, and
        `strides` those that later pieces expect of each output, in terms of the symbols.
        """
        self._compiled = compiled
        self._tensors, self._written = tensors, written
        self._symbols, self._strides = symbols, strides
        self._strides_at: tuple[list[int] | None, dict[int, tuple[int, ...]]] = (None, {})
        self._has_found_backward = False

    def __call__(self, running: list[BlockRun], *inputs: Any) -> Sequence[Any]:
        if StreamedBlock.by_storage:
            _keep_absent_weights([inputs[each] for each in self._tensors], running)
        # Generated kernels take a writable pointer to every input, which would count as an edit.
        if self._written is None or any(_core.is_streamed(inputs[each]) for each in self._written):
            outputs = list(self._compiled(*inputs))
        else:
            first_node = torch._C._autograd._get_sequence_nr()
            outputs = list(_core.call_read_only(self._compiled, *inputs))
            if not self._has_found_backward and torch.is_grad_enabled():
                self._has_found_backward = _make_backward_read_only(outputs, first_node)
        for position, strides in self._expected_strides(inputs).items():
            if outputs[position].stride() != strides:
                outputs[position] = _with_strides(outputs[position], strides)
        if running:
            # An input that was changed in place is a result too.
            running[-1].results += outputs, inputs
        return outputs

    def _expected_strides(self, inputs: Sequence[Any]) -> dict[int, tuple[int, ...]]:
        sizes = [inputs[each] for each in self._symbols.values()]
        known_sizes, strides = self._strides_at
        if sizes != known_sizes:
            values = dict(zip(self._symbols, sizes, strict=True))
            strides = {
                position: tuple(int(each.xreplace(values)) for each in formulas)
                for position, formulas in self._strides.items()
            }
            self._strides_at = sizes, strides
        return strides


def _keep_absent_weights(tensors: list[torch.Tensor], running: list[BlockRun]) -> None:
    """Makes resident each weight that is about to be used outside its block."""
    own = running[-1].block.keep_resident if running else {}
    for tensor in tensors:
        storage = _core.storage_id(tensor)
        if storage in own or not _core.is_streamed(tensor):
            continue
        block = StreamedBlock.by_storage.get(storage)
        if block is not None and all(each.block is not block for each in running):
            block.keep_resident[storage](tensor)


def _make_backward_read_only(outputs: Sequence[object], first_node: int) -> bool:
    """Wraps the backward of each compiled function that made `outputs`. Returns true if any did."""
    nodes: list[Any] = [each.grad_fn for each in outputs if isinstance(each, torch.Tensor)]
    made = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in made and node._sequence_nr() >= first_node:
            made.add(node)
            nodes += [each for each, _ in node.next_functions]
    functions = {each._forward_cls for each in made if each.name() == "CompiledFunctionBackward"}
    for each in functions:
        if not each.metadata.indices_of_inputs_that_requires_grad_with_mutations_in_bw:
            # This runs the kernels alone. `backward` also unpacks the saved tensors, which may run
            # a checkpoint's recomputation and deferred work, and those may edit a weight.
            kernels = functools.partial(_core.call_read_only, each._backward_impl)
            each._backward_impl = staticmethod(kernels)
    return bool(functions)


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Gives a tensor the strides of eager mode, since inductor may choose others for a view."""
    dimensions = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if not tensor.numel() or all(size == 1 or has == wanted for size, has, wanted in dimensions):
        return tensor
    return _Restride.apply(tensor, strides)  # type: ignore[no-any-return]


class _Restride(torch.autograd.Function):
    """Copies a tensor to other strides, which may be those of an expanded tensor."""

    @staticmethod
    def forward(_context: object, tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
        result = tensor.new_empty_strided(tensor.shape, strides)
        distinct = tuple(slice(None if each else 1) for each in strides)
        result[distinct].copy_(tensor[distinct])
        return result

    @staticmethod
    def backward(_context: object, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None
