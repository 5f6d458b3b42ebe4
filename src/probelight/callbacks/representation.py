"""The callback that looks inside the network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor

from probelight.callbacks.options import SharedOptions
from probelight.callbacks.probe import Probe, as_probe
from probelight.callbacks.probing import ProbingCallback, Run
from probelight.callbacks.track import Track
from probelight.engine import trees
from probelight.engine.call import Call
from probelight.engine.features import features_of, layers_through_depth, named_layer
from probelight.engine.given import listed
from probelight.engine.inputs import ImageList
from probelight.engine.layers import Layer, find_module
from probelight.engine.plan import Plan, Survey
from probelight.messages import ArgumentError, NotApplicableError, ProbelightError
from probelight.render.scene import Scene
from probelight.views.base import Snapshot, TooFewSamplesError, View
from probelight.views.registry import DEFAULT_VIEWS, ViewSpec, build_views


@dataclass(frozen=True)
class Outline:
    plan: Plan
    layers: list[Layer]
    views: list[View]


class RepresentationMonitor(ProbingCallback[None]):
    """Shows what a few layers have learned, on a fixed sample, before training and at each validation.

    Args:
        layers: their names. By default a few through the depth, the last being what the head reads.
        views: names or objects from `probelight.views`. By default the cheap ones, where they apply.
        also: views on top of those, such as `Concepts`, `ClassImages` and `ProxyTree`.
        probe: a count of validation samples or a `Probe`. A few dozen are too few for these numbers.
        options: those that all callbacks share.
    """

    section = "representation"
    splits = False

    def __init__(
        self,
        layers: str | Sequence[str] | None = None,
        views: Sequence[ViewSpec] | None = None,
        *,
        also: Sequence[ViewSpec] = (),
        probe: int | Probe = 512,
        **options: Unpack[SharedOptions],
    ) -> None:
        super().__init__({"": as_probe(probe)}, _everything, **options)
        if as_probe(probe).worst is not None:
            raise ArgumentError("These views need a fixed sample. Leave `worst=` out of the probe.")
        self.layers = listed(layers)
        asked = build_views(views) + build_views(also)
        left = [name for name in DEFAULT_VIEWS if views is None and all(name != view.name for view in asked)]
        self._optional = build_views(left)
        self.views = self._optional + asked

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        for layer in self.layers:
            find_module(pl_module, layer)

    def measure(self, run: Run, call: Call) -> None:
        run.track.prepared = run.track.prepared or self._outline(call)
        self._show(run, call, run.track.prepared)

    def report(self, run: Run, parts: list[None]) -> None:
        """The views have written into the record."""

    def forget(self, track: Track) -> None:
        for view in self.views:
            view.forget(track.prefix)

    def _outline(self, call: Call) -> Outline:
        survey = Survey(call, self.options, self.messages.warnings_only())
        if isinstance(survey.plan.feed, ImageList):
            raise ProbelightError("It needs inputs that all have one size. Leave it out for this model.")
        layers = [named_layer(survey, name) for name in self.layers] if self.layers else layers_through_depth(survey)
        self.messages.inform(f"watching {', '.join(layer.name for layer in layers)}.")
        fitting = [view for view in self.views if view not in self._optional or survey.plan.layout.kind in view.kinds]
        views = [view for view in fitting if self._attempt(view, partial(view.prepare, survey))]
        return Outline(survey.plan, layers, views)

    def _show(self, run: Run, call: Call, outline: Outline) -> None:
        passes = self.passes_for(call, outline.plan, self.seed)
        features, outcome = self.chunker.attempt(partial(features_of, passes, outline.layers))
        if not all(own.mean.isfinite().all() for own in features.values()):
            raise ProbelightError("Some activations are not finite. The model has probably diverged: check the loss.")
        inputs = outline.plan.feed.given(call).detach().cpu()
        scene = Scene(inputs, None, outline.plan.layout, outcome, run.samples.index, self.naming_for(run))
        snapshot = Snapshot(passes, features, scene, run.record, run.track.prefix)

        def show(view: View) -> None:
            if call.size < view.fewest_samples:
                raise TooFewSamplesError(view.fewest_samples, call.size)
            self.chunker.attempt(partial(view.show, snapshot))

        for view in outline.views:
            self._attempt(view, partial(show, view))

    def _attempt(self, view: View, work: Callable[[], object]) -> bool:
        with self.faults.guard(view.name):
            try:
                work()
            except NotApplicableError as error:
                if view not in self._optional:
                    raise NotApplicableError(f"{view.name} does not apply here. {error}") from None
                self.messages.inform(f"{view.name} is left out. {error}")
            else:
                return True
        return False


def _everything(output: Any, batch: Any) -> Tensor:
    """A score that all outputs go into, so that a model of any kind can be traced."""
    outputs = [x for x in trees.tensors(output).values() if x.is_floating_point() and x.ndim]
    return torch.stack([x.reshape(len(x), -1).sum(1) for x in outputs if len(x) == len(outputs[0])]).sum(0)
