"""Finds where a traced graph must be cut for its streamed blocks, and copies out the pieces."""

import itertools
import operator
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .block_hooks import ENTER, LEAVE

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPENS = re.compile("_enter_|_increment_|push_|_hooks_disable")
_CLOSES = re.compile("_exit|_decrement_|pop_|_hooks_enable")


def is_checkpoint(target: object) -> bool:
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


def attribute_of(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def body_of(checkpoint: Node) -> GraphModule:
    body: GraphModule = attribute_of(checkpoint.all_input_nodes[0])
    return body


def runs_blocks(node: Node) -> bool:
    """Returns true for a marker, and for a checkpoint that holds one."""
    if is_checkpoint(node.target):
        return any(map(runs_blocks, body_of(node).graph.nodes))
    return node.target in (ENTER, LEAVE)


def _unpacks_checkpoint(node: Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else None
    return source is not None and runs_blocks(source)


def switches_mode(node: Node) -> bool:
    """Returns true for a node that takes and gives no data, such as the start of `no_grad`."""
    has_data = isinstance(node.meta.get("example_value"), (torch.Tensor, tuple, list, *SYMBOLIC))
    is_call = node.op == "call_function" and not isinstance(
        node.target, torch._ops.HigherOrderOperator
    )
    return is_call and not has_data and all(map(switches_mode, node.all_input_nodes))


def split(module: GraphModule) -> list[Node | list[Node]]:
    """Returns the graph's calls in order: lists to compile, and nodes to run between them."""
    _hoist_markers(module)
    calls = [each for each in module.graph.nodes if each.op.startswith("call_")]
    parts: list[Node | list[Node]] = []
    for is_cut, group in itertools.groupby(
        calls, lambda v: runs_blocks(v) or _unpacks_checkpoint(v)
    ):
        nodes = list(group)
        if is_cut:
            parts += nodes
        elif _restores_modes(nodes):
            parts.append(nodes)
        else:
            for is_switch, run in itertools.groupby(nodes, switches_mode):
                members = list(run)
                parts += members if is_switch else [members]
    for part in parts:
        if isinstance(part, list):
            _unpack_escaping_tuples(part)
    return parts


def _hoist_markers(module: GraphModule) -> None:
    """Moves the markers out of each checkpoint of one block, so that the backend recomputes it."""
    for node in [each for each in module.graph.nodes if is_checkpoint(each.target)]:
        body = body_of(node)
        _hoist_markers(body)
        markers = list(filter(runs_blocks, body.graph.nodes))
        if [each.target for each in markers] != [ENTER, LEAVE]:
            continue
        inner_token = markers[0].all_input_nodes[0]
        position = 1 + body.graph.find_nodes(op="placeholder").index(inner_token)
        token = node.args[position]
        node.args = node.args[:position] + node.args[position + 1 :]
        for each in (*markers, inner_token):
            body.graph.erase_node(each)
        body.recompile()
        # The checkpoint's results are unpacked right after it, and that belongs in its piece.
        last = node
        while last.next in node.users:
            last = last.next
        with module.graph.inserting_before(node):
            module.graph.call_function(ENTER, (token,))
        with module.graph.inserting_after(last):
            module.graph.call_function(LEAVE, (token,))


def _restores_modes(nodes: list[Node]) -> bool:
    """Returns true if the nodes are known to end in the modes that they began in."""
    depth = toggles = 0
    for node in filter(switches_mode, nodes):
        name = str(getattr(node.target, "_qualified_op_name", node.target))
        depth += bool(_OPENS.search(name)) - bool(_CLOSES.search(name))
        if node.target is torch._C._set_grad_enabled:
            toggles += 1
        elif depth < 0 or "set_" in name or "_sdpa_kernel" in name:
            return False
    return depth == 0 and toggles % 2 == 0


def _unpack_escaping_tuples(nodes: list[Node]) -> None:
    """Makes later pieces use a tuple's items, since a backend takes only tensors and numbers."""
    inside = set(nodes)
    for node in nodes:  # The items are appended, so nested tuples are unpacked too.
        values = node.meta.get("example_value")
        outside = [each for each in node.users if each not in inside]
        if not outside or not isinstance(values, tuple | list):
            continue
        items = list(values)
        for index, value in enumerate(values):
            if isinstance(value, (torch.Tensor, tuple, list, *SYMBOLIC)):
                with node.graph.inserting_after(node):
                    items[index] = node.graph.call_function(operator.getitem, (node, index))
                items[index].meta["example_value"] = value
                nodes.append(items[index])
                inside.add(items[index])
        replacement = {node: tuple(items)}
        for user in outside:
            user.args, user.kwargs = _substitute(user, replacement)


def _substitute(node: Node, replacements: Mapping[Node, Any]) -> Any:
    return map_arg((node.args, node.kwargs), lambda each: replacements.get(each, each))


def _is_copied(node: Node) -> bool:
    """Returns true for an attribute that a piece holds itself, such as a subgraph."""
    return node.op == "get_attr" and not isinstance(attribute_of(node), torch.Tensor)


def _used_by(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    used = (each for node in nodes for each in node.all_input_nodes if each not in inside)
    return list(dict.fromkeys(used))


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    return [each for each in _used_by(nodes) if not _is_copied(each)]


def outputs_of(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [each for each in nodes if not inside.issuperset(each.users)]


def extract(
    nodes: Sequence[Node], inputs: Sequence[tuple[Sequence[Node], object]], whole: GraphModule
) -> GraphModule:
    """Copies `nodes` into a graph like Dynamo's. An input is the nodes that it is, and a value."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for number, (originals, value) in enumerate(inputs):
        placeholder: Any = graph.placeholder(f"input_{number}")
        placeholder._dynamo_source = None
        if originals and originals[0].op == "placeholder":
            placeholder.meta.update(originals[0].meta)
            placeholder._dynamo_source = getattr(originals[0], "_dynamo_source", None)
        placeholder.meta["example_value"] = value
        copies.update(dict.fromkeys(originals, placeholder))
    for node in (*filter(_is_copied, _used_by(nodes)), *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[each] for each in outputs_of(nodes)))
    piece = GraphModule(nodes[0].graph.owning_module, graph)  # type: ignore[arg-type]
    piece.meta.update(whole.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        setattr(piece, name, getattr(whole, name, None))
    return piece


def describe(nodes: Iterable[Node], inputs: Mapping[Node, int]) -> Iterator[Hashable]:
    """Yields values that are equal for two lists of nodes only if they compute the same thing."""
    names = {node: _Name(f"input {number}") for node, number in inputs.items()}
    for number, node in enumerate(nodes):
        for each in node.all_input_nodes:
            if each not in names:
                names[each] = _Name(f"attribute {len(names)}")
                yield from _describe_attribute(each)
        names[node] = _Name(f"node {number}")
        yield node.op
        if node.op in ("get_attr", "call_module"):
            yield from _describe_attribute(node)
        elif node.op != "placeholder":
            yield node.target
        # A size that depends on data has its own symbol, and its own checks, in each block.
        extras = node.meta.get("custom"), node.meta.get("unbacked_bindings")
        yield repr((_substitute(node, names), extras))


def _describe_attribute(node: Node) -> Iterator[Hashable]:
    value = attribute_of(node)
    if isinstance(value, GraphModule):
        yield from describe(value.graph.nodes, {})
        yield value.meta.get("_checkpoint_context_fn")
    else:
        yield id(value)


class _Name(str):
    """Stands for a node among arguments, where it cannot be taken for a string."""

    def __repr__(self) -> str:
        return f"<{self}>"
