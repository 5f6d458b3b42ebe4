"""Keeping a plan from one call to the next, for as long as it holds."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from probelight.core.config import Config
from probelight.core.messages import Messages
from probelight.execution.plan import Plan
from probelight.inspection.call import Call
from probelight.inspection.outline import outline_of
from probelight.objectives.choice import fits_labels
from probelight.objectives.task import checked_classes


class HasPlan(Protocol):
    plan: Plan


Planned = TypeVar("Planned", bound=HasPlan)
T = TypeVar("T")


class Kept(Generic[Planned]):
    """What was made from a model's trace. A copy starts afresh."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._made: tuple[Any, Planned] | None = None  # after all that it depends on

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._messages,)

    def use(
        self, call: Call, config: Config, make: Callable[[], Planned], work: Callable[[Planned], T], also: object = None
    ) -> T:
        """Does the `work` with what `make` gave, now or at an earlier call. `also` is anything else that it read."""
        asked = "classes" if isinstance(config.target, int | Tensor) else config.target
        outline = (vars(config) | {"target": asked}, also, outline_of(call))
        if self._made is not None and self._made[0] == outline:
            with suppress(Exception):  # the model may take another way for these inputs. A true fault comes again.
                plan = self._made[1].plan
                if fits_labels(plan.objective, call, plan.feed.path, config, self._messages):
                    return work(self._made[1])
        self._made = outline, make()
        return work(self._made[1])


def with_classes(plan: Plan, config: Config, size: int, holds: Callable[[Tensor], bool] = bool) -> Plan:
    """A kept plan, with the classes that this call asks for."""
    if not isinstance(config.target, int | Tensor) or plan.objective.task is None:
        return plan
    classes = checked_classes(config.target, plan.objective.task, size, holds)
    return replace(plan, objective=replace(plan.objective, target=classes))
