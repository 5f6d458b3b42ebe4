"""Choosing the layer at which a model is cut in two, for a method that runs only the part after it."""

import math

from torch import nn

from probelight.core.messages import NotApplicableError
from probelight.inspection.graph import node_of, upstream
from probelight.inspection.layers.choice import Layer, LayerFinder
from probelight.inspection.trace import ModuleOutput

LARGEST_BY_PIXEL = 64  # on the input's longest side
FEWEST_CELLS = 100
# Of the layers with weights, after the cut. An earlier cut is noisier and dearer, and a later one less faithful.
TAIL_SHARE = 1 / 4
PER_LEVEL = 0.03  # of that share, for each level of nesting: a block's output is narrower than what lies inside it

Candidate = tuple[ModuleOutput, Layer]


def middle_layer(finder: LayerFinder) -> Layer | None:
    """The default for a large image or volume: the trunk's layer with about a quarter of the depth after it."""
    layout, total = finder.layout, finder.trace.recorder.depth
    if layout.kind not in ("image", "volume") or max(layout.grid(finder.trace.input)) <= LARGEST_BY_PIXEL:
        return None
    leading = [pair for pair in finder.candidates if pair[0].edge.node in finder.leading and pair[0].depth]
    trunk = _trunk(finder, _without_decoder(leading))

    def misfit(place: int) -> tuple[bool, bool, float, int]:
        output, layer = trunk[place]
        # A stride that reads the layer directly leaves a checkerboard in its gradient.
        before_stride = place + 1 < len(trunk) and 2 * _cells(trunk[place + 1][1]) <= _cells(layer)
        distance = abs(1 - output.depth / total - TAIL_SHARE) + PER_LEVEL * layer.name.count(".")
        return _cells(layer) < FEWEST_CELLS, before_stride, distance, -place

    ranked = (trunk[place] for place in sorted(range(len(trunk)), key=misfit))
    return next((layer for output, layer in ranked if finder.reaches_score(output, layer)), None)


def on_trunk(finder: LayerFinder, wanted: str | nn.Module) -> Layer:
    """The layer that the user asked for, unless a path to the score gets around it."""
    layer = finder.named(wanted)
    output = layer.output_in(finder.trace)
    if _trunk(finder, [(output, layer)]):
        return layer
    trunk = [pair for pair in _trunk(finder, finder.candidates) if finder.reaches_score(*pair)]
    nearest = sorted(trunk, key=lambda pair: abs(pair[0].depth - output.depth))[:2]
    choices = " or ".join(repr(name) for name in [*(other.name for _, other in nearest), "input"])
    raise NotApplicableError(
        f"The input also reaches the score around {layer.name}, so values there would not sum to the change in the "
        f"score. As `layer`, pass {choices}."
    )


def _trunk(finder: LayerFinder, candidates: list[Candidate]) -> list[Candidate]:
    """Those that every path to the score passes through. Of modules that return the same tensor, the outermost."""
    source, score = node_of(finder.trace.input), node_of(finder.score)
    outermost = {output.edge.node: (output, layer) for output, layer in candidates}
    return [pair for node, pair in outermost.items() if source not in upstream([score], without=[node])]


def _without_decoder(candidates: list[Candidate]) -> list[Candidate]:
    """Leaves out where the grid gets finer again. There a map would only show the predicted region."""
    cells = [_cells(layer) for _, layer in candidates]
    coarsest = max((place for place, count in enumerate(cells) if count == min(cells)), default=0)
    return candidates[: coarsest + 1]


def _cells(layer: Layer) -> int:
    return math.prod(layer.arrangement.cells)
