"""Finding a way to call the model that gives the recorded step's scores."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch, is_image_list
from probelight.core.messages import ProbelightError, is_out_of_memory
from probelight.core.trees import Path
from probelight.inspection.step.agreement import compare, epsilon_of
from probelight.inspection.step.checked import CheckedStep, Way, Wish, programs_in
from probelight.inspection.step.describing import describe
from probelight.inspection.step.dry_run import Step
from probelight.inspection.step.program import PASS_FORWARD, Program, without_ignored
from probelight.inspection.step.recording import CHECKED_ROWS, Recording, sketch_of
from probelight.inspection.step.replay import has_batch_numbers
from probelight.isolation.context import device_of

EMBEDDINGS = (
    "The step compares the model's outputs with each other, so they are embeddings and not class scores, and no sample "
    "has a partner of its own. Pass `target=`, a function (output, batch) -> one score per sample."
)


@torch.no_grad()
def check_step(step: Step, recording: Recording, wish: Wish, can_collect: bool) -> CheckedStep | None:
    """The cheapest way that gives the recorded scores. None if the step calls no model.

    `can_collect` says whether the probe can be taken from the real steps of a validation.
    """
    if not recording.calls_model:
        return None
    programs = programs_in(recording, wish)
    program, failure = programs[0], ""
    if program.use.family == "embeddings" and wish.needs_score and not wish.whole_output:
        raise ProbelightError(EMBEDDINGS)
    for way, resize, own_size in _attempts(program, can_collect):
        checked = CheckedStep(step, wish, program, way, resize, False, *describe(step.name, programs, way), own_size)
        try:
            verdict = _check(checked)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failure = failure or f" ({type(error).__name__}: {str(error).rstrip('.')[:200]})"
            continue
        if verdict != "other":
            return replace(checked, noisy=verdict == "noisy")
    if program.may_reorder and not can_collect:
        raise ProbelightError(f"`{step.name}` sorts its samples, so ours cannot be followed. {PASS_FORWARD}")
    raise ProbelightError(
        f"Our pass does not give the scores of the real `{step.name}`{failure}, so nothing is drawn. A sample's scores "
        f"may depend on the rest of its batch, or on state that the step sets and takes back. {PASS_FORWARD}"
    )


def _attempts(program: Program, can_collect: bool) -> list[tuple[Way, bool, bool]]:
    """Each way, with whether it exchanges the batch size and whether it keeps to the recorded one."""
    reads_sizes = any(event.after_size for event in program.recording.events)
    at_any_size: list[tuple[Way, bool, bool]] = []
    at_own_size: list[tuple[Way, bool, bool]] = []
    for way in _ways(program, can_collect):
        is_replayed = way != "whole step"
        at_any_size += [(way, resize, False) for resize in ((True, False) if reads_sizes and is_replayed else (False,))]
        at_own_size += [(way, False, True)] * (is_replayed and not has_batch_numbers(program.model_events))
    return at_own_size + at_any_size if program.stitches else at_any_size + at_own_size


def _ways(program: Program, can_collect: bool) -> list[Way]:
    """The ways that may be right for this program, from the one that runs the least of the user's code."""
    whole: list[Way] = ["whole step"] if program.use.loss else []
    real: list[Way] = ["real steps"] if can_collect else []
    if program.may_reorder:
        return real  # on our samples, it would give one sample's map the place of another
    if has_batch_numbers(program.model_events):
        return real + whole  # the real steps show whether those numbers stay the same
    if program.may_be_ragged:
        return ["dry run", *real, *whole]  # real batches of different lengths cannot be joined
    replayed: list[Way] = [] if program.needs_step else ["replay"]
    return replayed + (real or ["dry run"]) + whole


def _check(checked: CheckedStep) -> str:
    """Runs the first real samples in a batch of another size, beside samples that were not there."""
    program, model = checked.program, checked.step.model
    batch, real = program.recording.batch, program.sketches()
    prepared = checked.way == "real steps"
    exact = program.prepare(batch)
    if program.caught or checked.way == "whole step":
        real = _scores_at_loss(checked, exact)
    batch = exact if prepared else batch
    if any(is_image_list(part) for part in exact.tree["arguments"].values()):
        rows = batch.size  # a detector pads its images to one size, so they must stay together
    else:
        # At its own size too, the checked samples must have a stranger in their batch.
        rows = min(max(batch.size - checked.own_size, 1), CHECKED_ROWS)
        batch = _with_strangers(batch, rows)
    real = {path: sketch[:rows] for path, sketch in real.items()}
    call, device = checked.call(batch, prepared), device_of(model)
    if program.use.labels is not None and call.labels is not None:
        labels = without_ignored(exact.tree["labels"], program.use)
        if labels is None or not _are_same(call.labels[:rows], labels[:rows], program.use.labels.from_model):
            return "other"

    def compute(autocast: torch.dtype | None) -> dict[Path, Tensor]:
        again = checked.call(batch, prepared) if checked.way == "replay" else call  # a preparation may be random
        with torch.autocast(device.type, autocast, cache_enabled=False) if autocast else nullcontext():
            output = trees.tensors(again.function(again.arguments.take(range(again.size)).tree))
        if () in output and output[()].shape[:1] != (again.size,):
            return {}
        return {path: sketch_of(tensor) for path, tensor in output.items()}

    epsilon = epsilon_of(program.model_events, device)
    verdicts = (
        compare(partial(compute, kind), real, epsilon) for kind in dict.fromkeys([None, program.use.call.autocast])
    )
    return next((verdict for verdict in verdicts if verdict != "other"), "other")


def _are_same(labels: Tensor, real: Tensor, from_model: bool) -> bool:
    """Those that the model makes, as of a partner, are rounded otherwise in another batch."""
    labels, real = labels.flatten().nan_to_num(), real.flatten().nan_to_num()
    if from_model and labels.shape == real.shape:
        return bool((labels - real).norm() <= 0.05 * real.norm())
    return torch.equal(labels, real)


def _scores_at_loss(checked: CheckedStep, exact: Batch) -> dict[Path, Tensor]:
    """The real scores where they stay inside a call: those of a replay, once that is seen to give the real loss."""
    program = checked.program
    if program.use.scores is not None and program.use.scores.sketch is not None:
        return {(): program.use.scores.sketch}
    whole = Program(program.recording, program.use, whole_output=True)
    call = whole.call(checked.step.model, exact.take(range(exact.size)), resize=False)

    def compute() -> dict[Path, Tensor]:
        output = call.function(call.arguments.take(range(call.size)).tree)
        return {path: sketch_of(tensor) for path, tensor in trees.tensors(output).items()}

    real = {path: x.sketch for path, x in program.use.call.outputs.items() if x.sketch is not None}
    if compare(compute, real, epsilon_of(program.model_events, device_of(call.module))) == "other":
        raise ProbelightError("its loss is another")
    call = program.call(checked.step.model, exact, resize=False)
    return {(): sketch_of(call.function(call.arguments.take(range(call.size)).tree))}


def _with_strangers(batch: Batch, rows: int) -> Batch:
    """The first `rows` samples, and then halved ones that bring the batch to another size and another mean.

    Halving keeps probabilities and codes in their range. On a GPU, a value outside it can ruin the process.
    """
    extra = batch.take([rows - 1] * (2 + (rows + 2 == batch.size)))
    return batch.take(range(rows)).join(
        extra.map_tensors(lambda x: x / 2 if x.is_floating_point() and x.ndim > 1 else x)
    )
