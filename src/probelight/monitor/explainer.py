"""Runs methods over a batch: `explain` for users, and the `Explainer` that the callback shares with it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.attribution import Attribution, Settings
from probelight.core.config import CHOICES, Config, Forward, Target
from probelight.core.layout import Kind
from probelight.core.messages import ArgumentError, Messages, NotApplicableError
from probelight.core.outcome import Outcome
from probelight.core.rows import padded_cat
from probelight.execution.chunks import Chunker
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, Plan, TracedModel
from probelight.inspection.call import Call, call_for
from probelight.inspection.inputs import ImageList
from probelight.isolation.context import isolated
from probelight.methods.base import Method
from probelight.methods.registry import MethodSpec, build_methods, further_defaults, method_for_mistakes
from probelight.monitor.mistakes import explains_labels, maps_of_predictions

if TYPE_CHECKING:  # torchmetrics takes a second to import, and `explain` does not need it
    from probelight.metrics.on_model import ModelStatistic

# Takes a method's name, and returns a context manager that may suppress that method's failure.
Guard = Callable[[str], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Explanation:
    """The maps of some samples, with what is needed to show them."""

    attributions: dict[str, Attribution]
    outcome: Outcome
    inputs: Tensor  # as the model got them; ids for text
    of_predictions: dict[str, Attribution]  # one method's heatmaps for the predicted classes of the mistakes

    def cpu(self) -> Self:
        moved: Self = trees.map_tensors(self, Tensor.cpu)
        return moved

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins the explanations of several batches. A method that failed on any of them is left out."""
        return cls(
            _by_method([part.attributions for part in parts]),
            Outcome.concatenate([part.outcome for part in parts]),
            padded_cat([part.inputs for part in parts]),
            _by_method([part.of_predictions for part in parts]),
        )


def _by_method(parts: list[dict[str, Attribution]]) -> dict[str, Attribution]:
    return {name: _joined([part[name] for part in parts]) for name in parts[0] if all(name in part for part in parts)}


def _joined(parts: list[Attribution]) -> Attribution:
    """Joins one method's attributions. A statistic that failed on any part is left out."""
    keys = [key for key in parts[0].measures if all(key in part.measures for part in parts)]
    return Attribution.concatenate(
        [replace(part, measures={key: part.measures[key] for key in keys}) for part in parts]
    )


@dataclass(frozen=True)
class Explainer:
    """The methods that apply to a model, and the plan for running them. Use it inside `isolated`."""

    plan: Plan
    methods: dict[Method, Needs]
    seed: int
    messages: Messages
    statistics: Sequence["ModelStatistic"] = ()
    settings: Settings | None = None
    optional: bool = False
    shows_mistakes: bool = False

    @classmethod
    def prepare(
        cls,
        call: Call,
        methods: Sequence[Method],
        config: Config,
        messages: Messages,
        optional: bool,
        guard: Guard = nullcontext,
    ) -> Self:
        """Traces the model and finds what each method needs.

        A method that does not apply is left out if `optional` is set, as for the defaults, and raises otherwise.
        """
        traced = TracedModel(call, config, messages)
        applicable = {}
        for method in [*methods, *further_defaults(traced)] if optional else methods:
            with guard(method.name):
                try:
                    needs = method.needs(traced)
                except NotApplicableError as error:
                    _leave_out(method, error, optional, messages)
                    continue
                if doubt := method.doubt(traced):
                    messages.inform(f"{method.name} {'is left out' if optional else 'may mislead'}. {doubt}")
                    if optional:
                        continue
                applicable[method] = needs
                if needs.layer is not None:
                    messages.inform(f"{method.name} uses layer {needs.layer.name}.")
        return cls(
            traced.plan, applicable, config.seed, messages, settings=_settings(traced.plan, config), optional=optional
        )

    def run(
        self,
        call: Call,
        positions: Sequence[int],
        background: Call | None,
        chunker: Chunker,
        guard: Guard = nullcontext,
    ) -> Explanation:
        """Explains the samples of `call` at `positions`."""
        if not isinstance(self.plan.feed, ImageList):
            return self._run(call, positions, background, chunker, guard)
        # One image at a time: together, a detector would pad them all to one size and shift their maps.
        return Explanation.concatenate([self._run(call, [at], background, chunker, guard) for at in positions])

    def worst(self, call: Call, count: int, chunker: Chunker) -> list[int]:
        """The samples with the highest loss, the worst first."""
        loss = Passes(call, self.plan, chunker, self.seed, self.messages).begin().shared.outcome.loss
        if loss is None:
            raise ArgumentError("`Probe(worst=)` needs the labels of a classification or regression. Pass `label=`.")
        return list(loss.nan_to_num(torch.inf).argsort(descending=True, stable=True)[:count].tolist())

    def _run(
        self, call: Call, positions: Sequence[int], background: Call | None, chunker: Chunker, guard: Guard
    ) -> Explanation:
        call, all_needs = call.take(positions), list(self.methods.values())
        passes = Passes(call, self.plan, chunker, self.seed, self.messages, all_needs, positions, background).begin()
        attributions, input_name = {}, str(call.names_of(self.plan.feed.path)[0]) or None
        cache: dict[Any, Tensor] = {}
        for method, needs in list(self.methods.items()):
            with guard(method.name):
                try:
                    found = chunker.attempt(partial(method.attribute, passes, needs))
                except NotApplicableError as error:
                    _leave_out(method, error, self.optional, self.messages)
                    del self.methods[method]
                    continue
                found = replace(found, input=input_name, settings=self.settings)
                attributions[method.name] = passes.heatmaps.completed(found, passes.shared.outcome)
            for statistic in self.statistics if method.name in attributions else ():
                with guard(f"{statistic.name} of {method.name}"):
                    found, again = attributions[method.name], partial(method.again, passes, needs)
                    measured = chunker.attempt(partial(statistic.measure, found, passes, again, cache))
                    attributions[method.name] = replace(found, measures=found.measures | measured)
        given, outcome = self.plan.feed.given(call), chunker.attempt(lambda: passes.shared).outcome
        inputs, of_predictions = given.detach() if isinstance(given, Tensor) else passes.inputs, {}
        chosen = method_for_mistakes([method for method in self.methods if method.name in attributions])
        if self.shows_mistakes and chosen is not None and explains_labels(passes):
            with guard(f"{chosen.name} of the wrong predictions"):
                work = partial(maps_of_predictions, chosen, self.methods[chosen], passes, attributions[chosen.name])
                of_predictions[chosen.name] = chunker.attempt(work)
        return Explanation(attributions, outcome, inputs, of_predictions)


def _leave_out(method: Method, error: NotApplicableError, optional: bool, messages: Messages) -> None:
    if not optional:
        raise NotApplicableError(f"{method.name} cannot explain this model. {error}") from None
    messages.inform(f"{method.name} is left out. {error}")


def _settings(plan: Plan, config: Config) -> Settings:
    """The task and kind are those that were found, because a statistic may lack the labels that showed them."""
    task = plan.objective.task
    name = task.name if task is not None and task.name in CHOICES["task"] else None
    return Settings(config.output, name, plan.layout.kind, config.seed, callable(config.target))


class _OncePerProcess(Messages):
    """Messages for `explain`, which is often called in a loop. Repeated warnings are left to Python's own filter."""

    def warn(self, text: str, topic: str | None = None) -> None:
        Messages().warn(text)


_messages = _OncePerProcess()


def explain(
    model: nn.Module,
    inputs: Any,
    methods: MethodSpec | Sequence[MethodSpec] | None = None,
    *,
    target: Target = "auto",
    forward: Forward | None = None,
    input: str | int | None = None,
    output: str | int | None = None,
    task: str | None = None,
    kind: Kind | None = None,
    chunk_size: int | None = None,
    seed: int = 0,
) -> dict[str, Attribution]:
    """Explains `model` on a batch, and leaves it as it was. Returns an `Attribution` for each method's name.

    `inputs` is a tensor, a tuple of positional arguments or a mapping of keyword arguments. The other arguments are
    those of `ExplanationMonitor`; `target` may also hold a class for each sample.
    """
    config = Config(target, forward, input, output, task=task, kind=kind, seed=seed)
    built, chunker = build_methods(methods), Chunker(chunk_size)
    with isolated(model, config.seed):
        call = call_for(model, inputs, forward)
        explainer = Explainer.prepare(call, built, config, _messages, optional=methods is None)
        return explainer.run(call, range(call.size), None, chunker).attributions
