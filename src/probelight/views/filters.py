import math

from torch import nn

from probelight.engine.layers import plain_name
from probelight.engine.plan import Survey
from probelight.messages import NotApplicableError
from probelight.render.mosaics import mosaic, tiles_of
from probelight.views.base import Snapshot, View

MOST = 64


class Filters(View):
    """The weights of the first convolution. Grey is zero, and each filter has its own scale."""

    name = "filters"
    kinds = ("image",)

    def prepare(self, survey: Survey) -> None:
        super().prepare(survey)
        first = next((x for x in survey.trace.modules if isinstance(x.module, nn.Conv2d)), None)
        if first is None or hasattr(first.module.weight, "device_mesh"):
            raise NotApplicableError("It needs a first convolution whose weights are not sharded.")
        self._path = first.name

    def show(self, snapshot: Snapshot) -> None:
        convolution = snapshot.passes.call.module.get_submodule(self._path)
        assert isinstance(convolution, nn.Conv2d)
        weights = convolution.weight.detach()[:MOST].float()
        weights = weights if weights.shape[1] in (1, 3) else weights.mean(1, keepdim=True)
        tiles = tiles_of(0.5 + (weights / weights.abs().amax((1, 2, 3), keepdim=True)).nan_to_num(0) / 2, 63)
        across = max(math.ceil(math.sqrt(len(tiles))), min(len(tiles), 8))
        rows = [(str(start), tiles[start : start + across]) for start in range(0, len(tiles), across)]
        title = f"{snapshot.record.when}: filters of {plain_name(self._path)}"
        snapshot.log("filters", mosaic(title, "Grey is zero. Each filter has its own scale.", rows))
