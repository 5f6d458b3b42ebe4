"""What a real validation step showed, and what follows from it for a probe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from probelight.core.batch import Batch
from probelight.core.messages import ProbelightError
from probelight.inspection.step.agreement import compare, epsilon_of
from probelight.inspection.step.checked import CheckedStep, Wish
from probelight.inspection.step.checking import check_step
from probelight.inspection.step.dry_run import Step
from probelight.inspection.step.program import PASS_FORWARD
from probelight.inspection.step.recording import Recording, sketch_of
from probelight.isolation.context import device_of

PASSED = "passed: on real samples, our pass gave the scores that `{}` computed{}."
UNCHECKED = "not made: there was no real step to check against."
OWN_FORWARD = "not made: `forward=` takes the place of the step."
DRY_RUN_SIZE = 7  # samples: more than `x, y = batch` would unpack, and no usual number of channels


@dataclass(frozen=True)
class RealStep:
    """One batch of a validation or test."""

    batch: Batch  # a copy from before the step
    first: bool
    last: bool
    whole_validation: bool  # False in a sanity check
    recording: Recording | None = None  # None where it was not wanted, or compiled code hid the step
    reported: Mapping[str, Any] = field(default_factory=dict)  # what a hidden step logged and returned
    edited: bool = False  # other callbacks may have changed the batch before we saw it


@dataclass(frozen=True)
class StepCheck:
    """How the next run calls the model, and in words how that was checked. Without `step`, by its signature."""

    step: CheckedStep | None
    text: str


REFUSED = StepCheck(None, "failed")
# No step has called a model so far. They have left their batches alone, or have done something that we cannot see.
IDLE, OPAQUE = StepCheck(None, UNCHECKED), StepCheck(None, "opaque")


def check_real_step(step: Step, real: RealStep, wish: Wish, can_collect: bool) -> StepCheck:
    """Works out the call from a real step, and checks it. It must run in isolation."""
    recording, held = real.recording, True
    if recording is None:
        recording, held = _in_place_of_hidden(step, real)
    checked = check_step(step, recording, wish, can_collect and real.recording is not None)
    if checked is None:
        return _without_model(recording)
    if not held:
        return StepCheck(checked, UNCHECKED)
    return StepCheck(checked, PASSED.format(step.name, ", within the model's own randomness" * checked.noisy))


def check_dry_run(step: Step, batch: Batch, wish: Wish) -> StepCheck:
    """Works out the call where there has been no real step, by running the step's start on a few samples."""
    small = batch.take([row * batch.size // DRY_RUN_SIZE for row in range(DRY_RUN_SIZE)])
    forms = [small]
    if len(small.fields) == 1 and not isinstance(small.tree, Mapping):  # only inputs, and the step may unpack a pair
        (inputs,) = small.fields.values()
        forms.insert(0, Batch.of((inputs, torch.zeros(small.size, dtype=torch.long, device=device_of(step.model)))))
    for form in forms:
        try:
            recording = step.record(form)[0]
            checked = check_step(step, recording, wish, can_collect=False)
            return _without_model(recording) if checked is None else StepCheck(checked, UNCHECKED)
        except Exception as error:
            if form is forms[-1]:
                if isinstance(error, ProbelightError):
                    raise
                raise ProbelightError(f"`{step.name}` failed on the probe ({error!r}). {PASS_FORWARD}") from error
    raise AssertionError


def _without_model(recording: Recording) -> StepCheck:
    touches = any(value.fields for event in recording.events if event.in_step for value in event.inputs.values())
    return OPAQUE if touches else IDLE


def _in_place_of_hidden(step: Step, real: RealStep) -> tuple[Recording, bool]:
    """Records the same batch in isolation. Also says whether the real step gave a number to hold it against."""
    recording, reported = step.record(real.batch, until_logged=True)
    shared = [name for name in reported if name in real.reported and isinstance(reported[name], Tensor | float)]
    pending = [reported]

    def numbers(values: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: sketch_of(torch.as_tensor(values[name]).squeeze()) for name in shared}

    def compute() -> dict[str, Tensor]:
        return numbers(pending.pop() if pending else step.record(real.batch, until_logged=True)[1])

    if compare(compute, numbers(real.reported), epsilon_of(recording.events, device_of(step.model))) == "other":
        raise ProbelightError(
            f"On the same batch, `{step.name}` gives another {shared[0].strip()} in isolation than it really did, so "
            f"nothing is drawn. A hook may change its batch or its weights. {PASS_FORWARD}"
        )
    return recording, bool(shared)
