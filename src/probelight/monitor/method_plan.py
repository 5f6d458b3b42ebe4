"""Works out which methods apply to a model, and runs them over a batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from probelight.core.attribution import Attribution, Settings
from probelight.core.config import CHOICES, Config
from probelight.core.messages import ArgumentError, Messages, NotApplicableError
from probelight.execution.assumptions import Assumptions
from probelight.execution.chunks import Chunker
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, Plan, TracedModel
from probelight.inspection.call import Call
from probelight.inspection.explained import all_inputs
from probelight.inspection.inputs import ImageList
from probelight.methods.base import Method
from probelight.methods.registry import further_defaults, method_for_mistakes
from probelight.monitor.explanation import Explanation
from probelight.monitor.mistakes import explains_labels, maps_of_predictions
from probelight.monitor.other_inputs import shown_beside

if TYPE_CHECKING:  # torchmetrics takes a second to import, and `explain` does not need it
    from probelight.metrics.on_model import ModelStatistic

T = TypeVar("T")
# Takes a method's name, and returns a context manager that may suppress that method's failure.
Guard = Callable[[str], AbstractContextManager[Any]]


class MethodPlan:
    """The methods that apply to a model, and the plan for running them. Make and use it inside `isolated`.

    A method that does not apply is left out if `optional` is set, as for the defaults, and raises otherwise.
    """

    def __init__(
        self,
        call: Call,
        methods: Sequence[Method],
        config: Config,
        messages: Messages,
        optional: bool,
        guard: Guard = nullcontext,
    ) -> None:
        traced = TracedModel(call, config, messages, all_inputs)
        self.plan, self.seed, self.messages, self.optional, self.guard = (
            traced.plan,
            config.seed,
            messages,
            optional,
            guard,
        )
        self.statistics: Sequence[ModelStatistic] = ()
        self.shows_mistakes = False
        self.methods: dict[Method, Needs] = {}
        self._origin: dict[str, Any] = {
            "input": self.plan.feed.name(call) or None,
            "settings": _settings(self.plan, config),
        }
        self._careful = False
        for method in [*methods, *further_defaults(traced)] if optional else methods:
            with guard(method.name):
                self._admit(method, traced)

    def verified(self, work: Callable[[Assumptions], T], fetch: Callable[[Any], Any] = lambda tree: tree) -> T:
        """The result of `work`, which is done again if what it assumed turns out to be wrong.

        `fetch` may bring the result to the host, so that one wait for the device serves both.
        """
        while True:
            assumptions = Assumptions(self._careful)
            result: T = work(assumptions)
            result, held = fetch((result, assumptions.held()))
            if held:
                return result
            self._careful = True

    def run(
        self, call: Call, positions: Sequence[int], background: Call | None, chunker: Chunker, assumptions: Assumptions
    ) -> Explanation:
        """Explains the samples of `call` at `positions`."""
        # One image at a time: together, a detector would pad them all to one size and shift their maps.
        groups = [[at] for at in positions] if isinstance(self.plan.feed, ImageList) else [positions]
        parts = []
        for group in groups:
            own, needs = call if group == range(call.size) else call.take(group), list(self.methods.values())
            passes = Passes(own, self.plan, chunker, self.seed, self.messages, needs, group, background, assumptions)
            parts.append(self._explain(passes.begin()))
        return Explanation.concatenate(parts)

    def worst(self, call: Call, count: int, chunker: Chunker) -> list[int]:
        """The samples with the highest loss, the worst first."""
        loss = Passes(call, self.plan, chunker, self.seed, self.messages).begin().shared.outcome.loss
        if loss is None:
            raise ArgumentError("`Probe(worst=)` needs the labels of a classification or regression. Pass `label=`.")
        return list(loss.nan_to_num(torch.inf).argsort(descending=True, stable=True)[:count].tolist())

    def _admit(self, method: Method, traced: TracedModel) -> None:
        try:
            needs = method.needs(traced)
        except NotApplicableError as error:
            self._leave_out(method, error)
            return
        if doubt := method.doubt(traced):
            self.messages.inform(f"{method.name} {'is left out' if self.optional else 'may mislead'}. {doubt}")
            if self.optional:
                return
        self.methods[method] = needs
        if needs.layer is not None:
            self.messages.inform(f"{method.name} uses layer {needs.layer.name}.")

    def _leave_out(self, method: Method, error: NotApplicableError) -> None:
        if not self.optional:
            raise NotApplicableError(f"{method.name} cannot explain this model. {error}") from None
        self.messages.inform(f"{method.name} is left out. {error}")
        self.methods.pop(method, None)

    def _explain(self, passes: Passes) -> Explanation:
        attributions: dict[str, Attribution] = {}
        cache: dict[Any, Tensor] = {}
        attempt = passes.chunker.attempt
        for method, needs in list(self.methods.items()):
            with self.guard(method.name):
                try:
                    found = replace(attempt(partial(method.attribute, passes, needs)), **self._origin)
                    attributions[method.name] = passes.heatmaps.completed(found, passes.shared.outcome)
                except NotApplicableError as error:
                    self._leave_out(method, error)
            for statistic in self.statistics if method.name in attributions else ():
                with self.guard(f"{statistic.name} of {method.name}"):
                    found, again = attributions[method.name], partial(method.again, passes, needs)
                    measured = attempt(partial(statistic.measure, found, passes, again, cache))
                    attributions[method.name] = replace(found, measures=found.measures | measured)
        given, outcome = self.plan.feed.given(passes.call), attempt(lambda: passes.shared).outcome
        inputs = given.detach() if isinstance(given, Tensor) else passes.inputs
        return Explanation(
            attributions, outcome, inputs, self._of_predictions(passes, attributions), shown_beside(passes)
        )

    def _of_predictions(self, passes: Passes, of_labels: dict[str, Attribution]) -> dict[str, Attribution]:
        if self.shows_mistakes and explains_labels(passes):
            method = method_for_mistakes([method for method in self.methods if method.name in of_labels])
            if method is not None:
                with self.guard(f"{method.name} of the wrong predictions"):
                    work = partial(maps_of_predictions, method, self.methods[method], passes, of_labels[method.name])
                    return {method.name: passes.chunker.attempt(work)}
        return {}


def _settings(plan: Plan, config: Config) -> Settings:
    """The task and kind are those that were found, because a statistic may lack the labels that showed them."""
    task = plan.objective.task
    name = task.name if task is not None and task.name in CHOICES["task"] else None
    return Settings(config.output, name, plan.layout.kind, config.seed, callable(config.target))
