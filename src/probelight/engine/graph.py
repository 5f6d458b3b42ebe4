"""Questions about data flow, answered from the autograd graph."""

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


def node_of(tensor: Tensor) -> Node | None:
    return get_gradient_edge(tensor).node if tensor.requires_grad else None


def upstream(nodes: Iterable[Node | None], without: Node | None = None) -> set[Node]:
    """These nodes and all that they were computed from, not passing through `without`."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node is not without and node not in found:
            found.add(node)
            pending.extend(source for source, _ in node.next_functions)
    return found


def operation_name(node: Node) -> str:
    """ "View" for a ViewBackward0."""
    return node.name().rpartition("::")[2].partition("Backward")[0]
