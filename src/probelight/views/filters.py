"""A picture of the first convolution's weights."""

from torch import nn

from probelight.core.messages import NotApplicableError
from probelight.core.results.panels import FilterPanel
from probelight.execution.plan import TracedModel
from probelight.inspection.layers.choice import plain_name
from probelight.views.base import Snapshot, View

MOST = 64


class Filters(View):
    """The weights of the first convolution. Grey is zero, and each filter has its own scale."""

    name = "filters"
    kinds = ("image",)

    def prepare(self, traced: TracedModel) -> None:
        super().prepare(traced)
        first = next((x for x in traced.trace.modules if isinstance(x.module, nn.Conv2d)), None)
        if first is None or hasattr(first.module.weight, "device_mesh"):
            raise NotApplicableError("It needs a first convolution whose weights are not sharded.")
        self._path = first.name

    def show(self, snapshot: Snapshot) -> None:
        convolution = snapshot.passes.call.module.get_submodule(self._path)
        assert isinstance(convolution, nn.Conv2d)
        weights = convolution.weight.detach()[:MOST].to("cpu", copy=True)
        snapshot.log(self.name, FilterPanel(plain_name(self._path), weights))
