"""Compiles a graph that runs streamed blocks in pieces, with the backend that the user chose.

Dynamo traces one graph, in which markers show where each block runs. A backend would move work on
the weights past those markers, and its backward would have none. So the graph is cut at them, and
each piece is compiled alone. Autograd then sees each block's nodes, as it does in eager mode.

This module imports Dynamo, so it is imported only once Dynamo has reached a block.
"""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import (
    _disable_saved_tensors_hooks_during_tracing,
    counters,
    to_fake_tensor,
)
from torch._guards import TracingContext, tracing
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, free_symbols
from torch.fx.node import map_arg
from torch.nn.attention import _cur_sdpa_kernel_backends
from torch.utils._pytree import tree_leaves

from .._storage.wrappers import is_wrapper, unwrap
from . import graph_cuts, piece_runs
from .block_hooks import ENTER, LEAVE
from .piece_runs import Piece, Program, Step

Backend = Callable[[GraphModule, list[Any]], Any]


def prepare_to_cut() -> str:
    """Returns why the graph that is being traced cannot have a block here, or an empty string."""
    output: Any = InstructionTranslator.current_tx().output
    is_captured = getattr(output.compiler_fn, "__name__", "") == "fullgraph_compiler"
    if is_captured or output.export or output.package is not None:
        return "a streamed block cannot be exported or compiled ahead of time (detach the streamer)"
    is_dual = torch.autograd.forward_ad._current_level >= 0
    if is_dual or torch._C._functorch.peek_interpreter_stack() is not None:
        return "a streamed block cannot be compiled inside a transform of `torch.func`"
    tracer = output.current_tracer
    while tracer.parent is not None:
        if not graph_cuts.is_checkpoint(tracer.source_target):
            return f"a streamed block cannot be compiled inside {tracer.source_target}"
        tracer = tracer.parent
    return ""


def _call_user_compiler(output: Any, graph: GraphModule, *arguments: Any) -> Any:
    backend = output.compiler_fn
    if any(map(graph_cuts.runs_blocks, graph.graph.nodes)):
        output.compiler_fn = functools.partial(_compile_in_pieces, backend)
        output.compiler_fn.__name__ = getattr(backend, "__name__", "backend")
    try:
        return _call_backend(output, graph, *arguments)
    finally:
        output.compiler_fn = backend


_call_backend = OutputGraph.call_user_compiler
OutputGraph.call_user_compiler = _call_user_compiler  # type: ignore[assignment, method-assign]


def _compile_in_pieces(backend: Backend, graph: GraphModule, inputs: list[Any]) -> Program:
    program, _ = _ProgramBuilder(graph, backend, graph, {}).build(list(map(_to_fake, inputs)))
    # AOTAutograd guards against aliased inputs, but Dynamo cannot check one that a piece made.
    guards = TracingContext.get().guards_context.aotautograd_guards
    guards[:] = [each for each in guards if None not in tree_leaves(vars(each))]
    return program


def _to_fake(value: Any) -> Any:
    context: Any = TracingContext.get()
    if not isinstance(value, torch.Tensor):
        return value
    if value in context.tensor_to_context:
        return to_fake_tensor(value, context.fake_mode)
    return context.fake_mode.from_tensor(value, static_shapes=True)


class _ProgramBuilder:
    """Runs a graph on fake tensors, and compiles each piece for the values that reach it."""

    def __init__(
        self, graph: GraphModule, backend: Backend, whole: GraphModule, pieces: dict[Any, Piece]
    ) -> None:
        self._graph, self._backend, self._whole, self._pieces = graph, backend, whole, pieces
        self._interpreter = PropagateUnbackedSymInts(graph)
        self._values: dict[Node, Any] = self._interpreter.env
        self._steps: list[Step] = []
        # Each symbol has its `SymInt`, and the step that reads it from the first value to show it.
        self._symbols: dict[sympy.Symbol, tuple[torch.SymInt, Step]] = {}
        self._read_symbols: set[sympy.Symbol] = set()

    def build(self, inputs: Sequence[object]) -> tuple[Program, object]:
        """Returns the program, and its results for the fake `inputs`."""
        graph = self._graph.graph
        parts = iter(graph_cuts.split(self._graph))
        placeholders = graph.find_nodes(op="placeholder")
        for node, value in zip(placeholders, inputs, strict=True):
            self._define(node, value)
        for node in graph.find_nodes(op="get_attr", sort=False):
            self._add_constant(node, graph_cuts.attribute_of(node))
        try:
            for part in parts:
                self._add_piece(part) if isinstance(part, list) else self._add_call(part)
        except BaseException:
            # The remaining switches close every `no_grad` or `autocast` that is open.
            for part in parts:
                if isinstance(part, Node) and graph_cuts.switches_mode(part):
                    self._add_call(part)
            raise
        output = graph.output_node()
        self._steps.append(_step_for(output, lambda results: results))
        program = Program([each.name for each in placeholders], self._steps, output.name)
        return program, map_arg(output.args[0], self._values.__getitem__)

    def _define(self, node: Node, value: Any) -> None:
        self._values[node] = value
        for size, read in _sizes_in(value):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                call = functools.partial(lambda read, _running, value: [read(value)], read)
                step = Step(call, [node.name], [f"${size.node.expr}"])
                self._symbols.setdefault(size.node.expr, (size, step))

    def _add_constant(self, node: Node, value: object) -> None:
        self._define(node, _to_fake(value))
        if isinstance(value, torch.Tensor):
            self._steps.append(Step(lambda _running: [value], [], [node.name]))

    def _add_call(self, node: Node) -> None:
        if node.target in (ENTER, LEAVE):
            call = piece_runs.enter if node.target is ENTER else piece_runs.leave
            self._steps.append(Step(call, [node.all_input_nodes[0].name], []))
        elif graph_cuts.is_checkpoint(node.target):
            operands: Any = node.args[1:]
            body = graph_cuts.body_of(node)
            builder = _ProgramBuilder(body, self._backend, self._whole, self._pieces)
            program, self._values[node] = builder.build([self._values[each] for each in operands])
            run = functools.partial(piece_runs.run_checkpoint, program)
            self._steps.append(Step(run, [each.name for each in operands], [node.name]))
        else:
            self._define(node, self._interpreter.run_node(node))
            self._steps.append(_step_for(node, node.target))
            self._steps[-1].switches_mode = graph_cuts.switches_mode(node)

    def _add_piece(self, nodes: list[Node]) -> None:
        names, inputs = self._gather_inputs(nodes)
        outputs = graph_cuts.outputs_of(nodes)
        values = [value for _, value in inputs]
        positions = {node: number for number, (same, _) in enumerate(inputs) for node in same}
        calls = tuple(graph_cuts.describe(nodes, positions))
        key = (calls, *map(nodes.index, outputs), *_describe_values(values), *_describe_modes())
        if key in self._pieces:
            self._propagate(nodes)
        else:
            # `Tensor.data` has a version count of its own, so it would hide an edit.
            hides_edits = torch._C._autograd._get_data_attr in calls  # type: ignore[attr-defined]
            self._pieces[key] = self._compile(nodes, inputs, hides_edits)
        for node in outputs:
            self._define(node, self._values[node])
        self._steps.append(Step(self._pieces[key], names, [each.name for each in outputs]))

    def _gather_inputs(self, nodes: list[Node]) -> tuple[list[str], list[tuple[list[Node], Any]]]:
        """Returns the names of a piece's inputs, and the nodes and the fake value of each.

        The symbols in their sizes come first, as in a graph of Dynamo's. One tensor is one input,
        however many nodes give it.
        """
        inputs: dict[object, tuple[list[Node], Any]] = {}
        for node in graph_cuts.inputs_of(nodes):
            value = self._values[node]
            identity = id(value) if isinstance(value, torch.Tensor) else node
            inputs.setdefault(identity, ([], value))[0].append(node)
        sized = [v for _, v in inputs.values() if isinstance(v, torch.Tensor | torch.SymInt)]
        symbols = [each for each in free_symbols(sized) if each in self._symbols]
        symbols.sort(key=str)
        for symbol in symbols:
            if symbol not in self._read_symbols:
                self._read_symbols.add(symbol)
                self._steps.append(self._symbols[symbol][1])
        names = [f"${each}" for each in symbols] + [same[0].name for same, _ in inputs.values()]
        return names, [*(([], self._symbols[each][0]) for each in symbols), *inputs.values()]

    def _compile(
        self, nodes: list[Node], inputs: list[tuple[list[Node], Any]], hides_edits: bool
    ) -> Piece:
        values = [value for _, value in inputs]
        graph = graph_cuts.extract(nodes, inputs, self._whole)
        traced = counters["aot_autograd"]["total"]
        if _edits_an_alias(graph, values):
            compiled = graph.forward
        else:
            # A backward is compiled later, from what its forward has left in the context.
            with tracing(copy.copy(TracingContext.get())):
                compiled = self._backend(graph, list(values))
        # AOTAutograd raises the version count of each input that it changes. Others may not.
        counts_edits = counters["aot_autograd"]["total"] != traced and not hides_edits

        tensors = {at: each for at, each in enumerate(values) if isinstance(each, torch.Tensor)}
        versions = {at: each._version for at, each in tensors.items() if not each.is_inference()}
        self._propagate(nodes)
        written = [
            at for at, v in tensors.items() if at not in versions or v._version > versions[at]
        ]

        symbols = {value.node.expr: at for at, (same, value) in enumerate(inputs) if not same}
        strides = {}
        for at, node in enumerate(graph_cuts.outputs_of(nodes)):
            value = self._values[node]
            if _is_strided(value):
                formulas = tuple(map(_formula, value.stride()))
                if all(each.free_symbols <= symbols.keys() for each in formulas):
                    strides[at] = formulas
        return Piece(compiled, list(tensors), written if counts_edits else None, symbols, strides)

    def _propagate(self, nodes: list[Node]) -> None:
        with _faking():
            for node in nodes:
                self._values[node] = self._interpreter.run_node(node)


@contextlib.contextmanager
def _faking() -> Iterator[None]:
    mode: Any = TracingContext.get().fake_mode
    with (
        mode,
        enable_python_dispatcher(),
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        # A checkpoint around the compiled call would count the fake tensors as saved ones.
        _disable_saved_tensors_hooks_during_tracing(),
    ):
        yield
    torch.clear_autocast_cache()


def _edits_an_alias(graph: GraphModule, inputs: list[Any]) -> bool:
    """Returns true if the graph changes an input that shares its storage with another.

    AOTAutograd handles only some such graphs. The cut has made this one, by parting a view from the
    call that took it.
    """
    storages = [each.untyped_storage()._cdata if _is_strided(each) else None for each in inputs]
    shared = [v for v, at in zip(inputs, storages, strict=True) if at and storages.count(at) > 1]
    versions = {each: each._version for each in shared if not each.is_inference()}
    if versions:
        with _faking():
            detached = [v.detach() if isinstance(v, torch.Tensor) else v for v in inputs]
            PropagateUnbackedSymInts(graph).run(*detached)
    return any(each._version != version for each, version in versions.items())


def _step_for(node: Node, function: Any) -> Step:
    """Returns a step that calls `function` with the node's arguments, and keeps no node alive."""
    names = [each.name for each in node.all_input_nodes]
    getters: Any = {each: operator.itemgetter(at) for at, each in enumerate(node.all_input_nodes)}
    template = map_arg((node.args, node.kwargs), getters.get)

    def call(_running: object, *values: object) -> list[object]:
        arguments, keywords = torch.fx.node.map_aggregate(
            template, lambda each: each(values) if isinstance(each, operator.itemgetter) else each
        )
        return [function(*arguments, **keywords)]

    return Step(call, names, [node.name])


def _is_strided(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not is_wrapper(value)


def _formula(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _sizes_in(value: Any) -> Iterator[tuple[object, Callable[[Any], int]]]:
    """Yields each number in a value, with the function that reads it from the real value."""
    if not isinstance(value, torch.Tensor):
        yield value, int
    elif value.layout == torch.strided:
        yield value.storage_offset(), operator.methodcaller("storage_offset")
        for method in ("size", "stride"):
            for dimension, size in enumerate(getattr(value, method)()):
                yield size, operator.methodcaller(method, dimension)


def _describe_values(values: Sequence[Any]) -> Iterator[Hashable]:
    """Yields all that a backend may assume of its inputs, which includes how they alias."""
    storages: dict[int, int] = {}
    for value in values:
        if not isinstance(value, torch.Tensor):
            is_number = isinstance(value, (int, float, *graph_cuts.SYMBOLIC))
            yield repr(value) if is_number else id(value)
            continue
        if is_wrapper(value):
            yield repr(value.__tensor_flatten__())  # type: ignore[attr-defined]
        for each in (value, *unwrap({"": value}).values()):
            yield type(each), each.dtype, each.device, each.layout, each.is_conj(), each.is_neg()
            yield each.requires_grad, each.is_leaf, isinstance(each, torch.nn.Parameter)
            yield repr((each.shape, [size for size, _ in _sizes_in(each)]))
            if _is_strided(each):
                yield storages.setdefault(each.untyped_storage()._cdata, len(storages))


def _describe_modes() -> Iterator[Hashable]:
    yield torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    yield torch.are_deterministic_algorithms_enabled(), *_cur_sdpa_kernel_backends(True)
    for device in ("cpu", "cuda"):
        yield torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
