"""Maps without a Trainer: `Explainer`, and `explain` for one use of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from probelight.core.attribution import Attribution
from probelight.core.config import Config, Forward, Target
from probelight.core.layout import Kind
from probelight.core.messages import Messages
from probelight.execution.assumptions import Assumptions
from probelight.execution.chunks import Chunker
from probelight.inspection.call import Call, call_for
from probelight.inspection.outline import outline_of
from probelight.isolation.context import isolated
from probelight.methods.registry import MethodSpec, build_methods
from probelight.monitor.method_plan import MethodPlan
from probelight.objectives.choice import checked_classes, fits_labels


class _OncePerProcess(Messages):
    """Messages for calls that often come in a loop. Repeated warnings are left to Python's own filter."""

    def warn(self, text: str, topic: str | None = None) -> None:
        Messages().warn(text)


_messages = _OncePerProcess()


class Explainer:
    """Explains batch after batch of one model, with the arguments of `explain`.

    It works the model out at the first call, and again only when the model's parts or settings, or the form of the
    inputs, have changed. The weights may change freely.
    """

    def __init__(
        self,
        model: nn.Module,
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
    ) -> None:
        self.model, self.methods, self._are_default = model, build_methods(methods), methods is None
        self._config = Config(target, forward, input, output, task=task, kind=kind, seed=seed)
        self._chunker = Chunker(chunk_size)
        self._kept: tuple[Any, MethodPlan] | None = None  # with all that the plan depends on

    def __call__(self, inputs: Any, *, target: Target | None = None) -> dict[str, Attribution]:
        """An `Attribution` for each method's name. `target` takes the place of the explainer's own."""
        config = self._config if target is None else replace(self._config, target=target)
        with isolated(self.model, config.seed):
            call = call_for(self.model, inputs, config.forward)
            asked = "classes" if isinstance(config.target, int | Tensor) else config.target
            outline = (asked, outline_of(call))
            if self._kept is not None and self._kept[0] == outline:
                with suppress(Exception):  # the model may take another way for these inputs. A true fault comes again.
                    plan = self._kept[1].plan
                    if fits_labels(plan.objective, call, plan.feed.path, config, _messages):
                        return self._run(self._kept[1], call, config)
            self._kept = outline, MethodPlan(call, self.methods, config, _messages, self._are_default)
            return self._run(self._kept[1], call, config)

    def _run(self, planned: MethodPlan, call: Call, config: Config) -> dict[str, Attribution]:
        def work(assumptions: Assumptions) -> dict[str, Attribution]:
            objective = planned.plan.objective
            if isinstance(config.target, int | Tensor) and objective.task is not None:
                classes = checked_classes(config.target, objective.task, call.size, assumptions.holds)
                planned.plan = replace(planned.plan, objective=replace(objective, target=classes))
            return planned.run(call, range(call.size), None, self._chunker, assumptions).attributions

        return planned.verified(work)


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
    those of `ExplanationMonitor`; `target` may also hold a class for each sample. An `Explainer` is faster for
    many batches.
    """
    explainer = Explainer(
        model,
        methods,
        forward=forward,
        input=input,
        output=output,
        task=task,
        kind=kind,
        chunk_size=chunk_size,
        seed=seed,
    )
    return explainer(inputs, target=target)
