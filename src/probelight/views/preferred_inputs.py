"""Inputs that maximise a class's logit or a unit's activation (Simonyan et al., arXiv 1312.6034)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from probelight.core.messages import ArgumentError, NotApplicableError, require_count, require_size
from probelight.core.results.panels import PreferredInputPanel
from probelight.core.rows import widened
from probelight.execution.features import named_layer, units_of, watch
from probelight.execution.plan import TracedModel
from probelight.isolation.randomness import private_generator
from probelight.objectives.classification import Multiclass
from probelight.views.base import Snapshot, View

RATE = 0.1


class PreferredInputs(View):
    """Maximises score - `l2` x the input's squared length, by `steps` of gradient ascent from nearly zero.

    By default `l2` is such that a linear score would give an input half as long as a real one.
    `images` holds the results of the last run.
    """

    kinds = ("image",)

    def __init__(self, steps: int, l2: float | None) -> None:
        self.steps = require_count("steps", steps, most=100_000)
        self.l2 = None if l2 is None else require_size("l2", l2)
        self.images = torch.empty(0)

    def ascend(self, snapshot: Snapshot, key: str, names: list[str], score: Callable[[Tensor, slice], Tensor]) -> None:
        """Optimises one image for each of `names`, and logs them under `key`."""
        passes = snapshot.passes
        real = widened(passes.inputs[:64])
        noise = torch.randn(real[:1].shape, generator=private_generator(passes.seed), dtype=torch.float32)
        start = 0.01 * real.std() * noise.to(real)  # at zero itself, a ReLU passes no gradient
        results = []
        for rows, _ in passes.blocks(samples=len(names)):
            images, reach = start.expand(rows.stop - rows.start, *start.shape[1:]), None
            for _ in range(self.steps):
                images = images.detach().requires_grad_()
                (gradient,) = passes.runner.backward(score(images, rows), [images])
                if reach is None:  # 1 / (2 l2): the best input is this times its own gradient
                    length = real.flatten(1).norm(dim=1).mean() / 2
                    reach = (
                        1 / (2 * self.l2) if self.l2 else (length / gradient.flatten(1).norm(dim=1)).nan_to_num(0, 0)
                    )
                    reach = torch.as_tensor(reach).to(real).view(-1, *[1] * (real.ndim - 1))
                images = images.detach().lerp(reach * gradient, RATE)
            results.append(images)
        self.images = torch.cat(results).cpu()
        snapshot.log(key, PreferredInputPanel(names, passes.layout.channels_first(self.images)))


class ClassImages(PreferredInputs):
    """The input that maximises the logit of each of `classes`, by default the first ten."""

    name = "class_images"

    def __init__(self, classes: Sequence[int] | None = None, steps: int = 100, l2: float | None = None) -> None:
        super().__init__(steps, l2)
        self.classes = classes

    def prepare(self, traced: TracedModel) -> None:
        super().prepare(traced)
        traced.require_gradient()
        task = traced.plan.objective.task
        if not isinstance(task, Multiclass) or task.classes is None:
            raise NotApplicableError("It is for classifiers.")
        self._task, self._classes = task, _in_range("classes", self.classes, task.classes)

    def show(self, snapshot: Snapshot) -> None:
        def logits(images: Tensor, rows: slice) -> Tensor:
            return self._task.by_class(snapshot.passes.runner.logits_of(images, [0] * len(images)))[
                :, self._classes[rows]
            ].diagonal()

        self.ascend(
            snapshot, self.name, [snapshot.annotated.name_of(torch.tensor(one)) for one in self._classes], logits
        )


class UnitImages(PreferredInputs):
    """The input that maximises the mean activation of each of `units` in `layer`, by default the first ten."""

    name = "unit_images"

    def __init__(
        self, layer: str, units: Sequence[int] | None = None, steps: int = 100, l2: float | None = None
    ) -> None:
        super().__init__(steps, l2)
        self.layer, self.units = layer, units

    def prepare(self, traced: TracedModel) -> None:
        super().prepare(traced)
        self._layer = layer = named_layer(traced, self.layer)
        shape = next(x.shape for x in traced.trace.modules if (x.name, x.call) == (layer.path, layer.call))
        self._units = _in_range("units", self.units, units_of(layer, torch.empty(shape, device="meta")).shape[1])

    def show(self, snapshot: Snapshot) -> None:
        def activity(images: Tensor, rows: slice) -> Tensor:
            units = watch(snapshot.passes, [self._layer], images, [0] * len(images))[0][self._layer]
            return units.reshape(*units.shape[:2], -1).mean(2)[:, self._units[rows]].diagonal()

        self.ascend(snapshot, f"{self._layer.name}/{self.name}", [f"unit {unit}" for unit in self._units], activity)


def _in_range(option: str, chosen: Sequence[int] | None, count: int) -> list[int]:
    if chosen is not None and (not chosen or not all(0 <= one < count for one in chosen)):
        raise ArgumentError(f"`{option}` {list(chosen)} are out of range: there are {count}, from 0.")
    return list(range(min(count, 10)) if chosen is None else chosen)
