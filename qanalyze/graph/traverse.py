"""Traversing graphs, their subgraphs and their data dependencies."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The graphs that a node holds as attributes: branches and loop bodies."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if isinstance(attribute.value, ir.Graph):
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            found.extend(attribute.as_graphs())
    return found


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph`, then every graph nested in it."""
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Every node at any depth, each before the nodes of its subgraphs."""
    for node in graph:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def inner_nodes(holder: ir.Node) -> list[ir.Node]:
    """The nodes in a node's subgraphs, at any depth."""
    return [node for graph in subgraphs(holder) for node in all_nodes(graph)]


def reads(node: ir.Node) -> list[ir.Value]:
    """The values that a node needs: its inputs, and what its subgraphs take from outside."""
    values = [value for value in node.inputs if value is not None]
    for inner in subgraphs(node):
        defined = {*inner.inputs, *inner.initializers.values()}
        defined.update(value for child in inner for value in child.outputs)
        used = [value for child in inner for value in reads(child)] + list(inner.outputs)
        values += [value for value in used if value not in defined]
    return list(dict.fromkeys(values))


def writes(node: ir.Node) -> list[ir.Value]:
    """A node's outputs, without the optional ones that it leaves out."""
    return [value for value in node.outputs if value.name]


def written(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """The outputs of all these nodes, in order."""
    return [value for node in nodes for value in node.outputs if value.name]


def name_of(item: ir.Value | ir.Node | None) -> str:
    """The name of a value or node; empty for an absent optional input."""
    return "" if item is None else item.name or ""


def input_at(node: ir.Node, index: int | None) -> ir.Value | None:
    """A node's input at `index`, or None when it has none there."""
    return node.inputs[index] if index is not None and index < len(node.inputs) else None


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    """Every input, initializer and node output, at any depth."""
    return {
        name_of(value): value
        for inner in all_graphs(graph)
        for value in (*inner.inputs, *inner.initializers.values(), *written(inner))
    }


def ancestors(
    values: Iterable[ir.Value], stop: Callable[[ir.Value], bool] = lambda value: False
) -> list[ir.Node]:
    """The nodes that compute `values`, in an order that can run, not looking past `stop`."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()
    stack: list[ir.Value | ir.Node] = [*reversed(list(values))]
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            order.append(item)
            continue
        node = item.producer()
        if node is not None and node not in seen and not stop(item):
            seen.add(node)
            stack.append(node)
            stack.extend(reads(node)[::-1])
    return order


def remove_node(graph: ir.Graph, node: ir.Node) -> None:
    """Remove a node, so that neither it nor its subgraphs still count as users of any value."""
    for held in all_nodes([node]):
        for index in range(len(held.inputs)):
            held.replace_input_with(index, None)
    graph.remove(node)


def drop_unused(graph: ir.Graph) -> None:
    """Remove, at any depth, the nodes and initializers that no output depends on.

    onnx-ir's RemoveUnusedNodesPass also takes unused outputs from the nodes that stay, such as the
    last state of a GRU. That would change the models that stored recipes give.
    """
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in subgraphs(node):
                drop_unused(inner)
        else:
            remove_node(graph, node)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]


def labelled_bodies(holder: ir.Node) -> dict[str, ir.Graph]:
    """The graphs in a node, at any depth, under labels such as "node/then_branch"."""
    return {
        f"{node.name}/{key}": attribute.as_graph()
        for node in all_nodes([holder])
        for key, attribute in node.attributes.items()
        if attribute.type == ir.AttributeType.GRAPH
    }
