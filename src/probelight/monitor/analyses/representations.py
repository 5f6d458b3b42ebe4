"""Views of the layers: the work of `RepresentationMonitor`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.arguments import listed
from probelight.core.config import Config
from probelight.core.messages import NotApplicableError, ProbelightError
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.results import Results
from probelight.execution.features import features_of, layers_through_depth, named_layer
from probelight.execution.plan import Plan, TracedModel
from probelight.inspection.call import Call
from probelight.inspection.inputs import ImageList
from probelight.inspection.layers.choice import Layer, find_module
from probelight.inspection.step.checked import Wish
from probelight.monitor.run import Analysis, Run
from probelight.views.base import Snapshot, TooFewSamplesError, View
from probelight.views.registry import DEFAULT_VIEWS, ViewSpec, build_views


@dataclass(frozen=True)
class ViewPlan:
    """The plan for the passes, the layers to watch and the views that apply."""

    plan: Plan
    layers: list[Layer]
    views: list[View]


class Representations(Analysis[Results]):
    """Collects a few layers' features in one pass, and hands them to each view."""

    section = "representation"
    splits = gathers = False

    def __init__(
        self,
        layers: str | Sequence[str] | None = None,
        views: Sequence[ViewSpec] | None = None,
        also: Sequence[ViewSpec] = (),
    ) -> None:
        self.layers = listed(layers)
        asked = build_views(views) + build_views(also)
        left = [name for name in DEFAULT_VIEWS if views is None and all(name != view.name for view in asked)]
        self._optional = build_views(left)
        self.views = self._optional + asked

    def check(self, model: nn.Module) -> None:
        for layer in self.layers:
            find_module(model, layer)

    def wish(self, config: Config) -> Wish:
        return Wish(config.output, needs_score=False)

    def measure(self, run: Run, call: Call) -> Results:
        planned = run.state.plan = run.state.plan or self._plan(run, call)
        passes = run.passes(call, planned.plan, run.config.seed)
        features, outcome = run.chunker.attempt(partial(features_of, passes, planned.layers))
        if not all(own.mean.isfinite().all() for own in features.values()):
            raise ProbelightError("Some activations are not finite. The model has probably diverged: check the loss.")
        inputs = planned.plan.feed.given(call).detach()
        naming = run.naming(planned.plan, outcome.label, run.samples.index)
        annotated = AnnotatedSamples(inputs, None, planned.plan.layout, outcome, run.samples.index, naming)
        snapshot = Snapshot(passes, features, annotated, Results(), run.state.previous)

        def show(view: View) -> None:
            if call.size < view.fewest_samples:
                raise TooFewSamplesError(view.fewest_samples, call.size)
            run.chunker.attempt(partial(view.show, snapshot))

        for view in planned.views:
            self._attempt(run, view, partial(show, view))
        return snapshot.results

    def conclude(self, run: Run, parts: list[Results]) -> Results:
        return parts[0]

    def _plan(self, run: Run, call: Call) -> ViewPlan:
        traced = TracedModel(call, replace(run.config, target=_everything), run.messages.warnings_only())
        if isinstance(traced.plan.feed, ImageList):
            raise ProbelightError("It needs inputs that all have one size. Leave it out for this model.")
        layers = [named_layer(traced, name) for name in self.layers] if self.layers else layers_through_depth(traced)
        run.messages.inform(f"watching {', '.join(layer.name for layer in layers)}.")
        fitting = [view for view in self.views if view not in self._optional or traced.plan.layout.kind in view.kinds]
        views = [view for view in fitting if self._attempt(run, view, partial(view.prepare, traced))]
        return ViewPlan(traced.plan, layers, views)

    def _attempt(self, run: Run, view: View, work: Callable[[], object]) -> bool:
        with run.faults.guard(view.name):
            try:
                work()
            except NotApplicableError as error:
                if view not in self._optional:
                    raise NotApplicableError(f"{view.name} does not apply here. {error}") from None
                run.messages.inform(f"{view.name} is left out. {error}")
            else:
                return True
        return False


def _everything(output: Any, batch: Any) -> Tensor:
    """A score that all outputs go into, so that a model of any kind can be traced."""
    outputs = [x for x in trees.tensors(output).values() if x.is_floating_point() and x.ndim]
    return torch.stack([x.reshape(len(x), -1).sum(1) for x in outputs if len(x) == len(outputs[0])]).sum(0)
