"""Maps without a Trainer: `Explainer`, and `explain` for one use of it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from probelight.core.attribution import Attribution
from probelight.core.config import Config, Forward, Target
from probelight.core.layout import Kind
from probelight.core.messages import Messages
from probelight.execution.assumptions import Assumptions
from probelight.execution.chunks import Chunker
from probelight.execution.kept import Kept, with_classes
from probelight.inspection.call import Call, call_for
from probelight.isolation.context import isolated
from probelight.methods.registry import MethodSpec, build_methods
from probelight.monitor.method_plan import MethodPlan
from probelight.monitor.other_inputs import with_others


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
        self._kept = Kept[MethodPlan](_messages)

    def __call__(self, inputs: Any, *, target: Target | None = None) -> dict[str, Attribution]:
        """An `Attribution` for each method's name. `target` takes the place of the explainer's own."""
        config = self._config if target is None else replace(self._config, target=target)
        with isolated(self.model, config.seed):
            call = call_for(self.model, inputs, config.forward)
            make = partial(MethodPlan, call, self.methods, config, _messages, self._are_default)
            return self._kept.use(call, config, make, partial(self._run, call, config))

    def _run(self, call: Call, config: Config, planned: MethodPlan) -> dict[str, Attribution]:
        def work(assumptions: Assumptions) -> dict[str, Attribution]:
            planned.plan = with_classes(planned.plan, config, call.size, assumptions.holds)
            return with_others(planned.run(call, range(call.size), None, self._chunker, assumptions).attributions)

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
