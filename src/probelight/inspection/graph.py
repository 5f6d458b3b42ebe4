"""Questions about data flow, answered from the autograd graph."""

from collections.abc import Collection, Iterable

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


def node_of(tensor: Tensor) -> Node | None:
    """The autograd node that receives this tensor's gradient, or None if it needs none."""
    return get_gradient_edge(tensor).node if tensor.requires_grad else None


def upstream(nodes: Iterable[Node | None], without: Collection[Node | None] = ()) -> set[Node]:
    """These nodes and all that they were computed from, not passing through `without`."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node not in without and node not in found:
            found.add(node)
            pending.extend(source for source, _ in node.next_functions)
    return found


def only_source(node: Node) -> Node | None:
    """The node's one differentiable input, or None if it has several or none."""
    sources = [source for source, _ in node.next_functions if source is not None]
    return sources[0] if len(sources) == 1 else None


def operation_name(node: Node) -> str:
    """The name of the node's forward operation, such as "View" for `ViewBackward0`."""
    return node.name().rpartition("::")[2].partition("Backward")[0]


# Linear in all their arguments.
_LINEAR = set(
    """AccumulateGrad Redirect Add Sub Rsub Neg Sum Mean Cumsum Cat Stack View UnsafeView Reshape ReshapeAlias Alias
    Clone ToCopy Copy CopySlices AsStrided Expand Repeat Permute Transpose T Squeeze Unsqueeze Select Slice Split
    SplitWithSizes UnsafeSplit Unbind Index IndexSelect IndexPut Gather Flip Roll Rot90 Diagonal Tril Triu Unfold Im2Col
    Col2Im PixelShuffle PixelUnshuffle ChannelShuffle ConstantPadNd MaskedFill Where Zero Fill""".split()
)
_LINEAR_FAMILIES = ("AvgPool", "Upsample", "ReflectionPad", "ReplicationPad")
# Linear as long as only one of these arguments depends on the input.
_FACTORS = dict.fromkeys(("Mul", "Mm", "Bmm", "Mv", "Dot", "Convolution", "Linear"), (0, 1)) | dict.fromkeys(
    ("Addmm", "Baddbmm", "Addmv", "Addcmul"), (1, 2)
)


def is_linear(node: Node) -> bool:
    """Whether the operation is affine in what depends on the input. Weights must be detached."""
    name = operation_name(node)
    live = {place for place, (source, _) in enumerate(node.next_functions) if source is not None}
    if name in _FACTORS:
        return not live >= set(_FACTORS[name])
    if name == "Div":
        return 1 not in live
    if "BatchNorm" in name:
        return live == {0} and not getattr(node, "_saved_training", False)
    return name in _LINEAR or any(family in name for family in _LINEAR_FAMILIES)
