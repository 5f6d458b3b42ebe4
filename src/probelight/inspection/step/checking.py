"""From a recorded step to a way of calling the model on any samples, which is shown to give that step's scores."""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch, is_image_list
from probelight.core.layout import Shape
from probelight.core.messages import ProbelightError, is_out_of_memory
from probelight.core.trees import Path
from probelight.inspection.call import Call
from probelight.inspection.layers import plain_name
from probelight.inspection.step.agreement import compare, epsilon_of
from probelight.inspection.step.dry_run import Step
from probelight.inspection.step.losses import FAMILIES, LossSite
from probelight.inspection.step.program import PASS_FORWARD, Program, caught_labels, without_ignored
from probelight.inspection.step.recording import CHECKED_ROWS, Event, Recording, sketch_of, upstream_events
from probelight.inspection.step.replay import has_batch_numbers, has_sizes, numbers_in
from probelight.inspection.step.uses import Use, look_inside, output_behind, uses_in
from probelight.isolation.context import device_of

# Who prepares the model's inputs: the recorded operations, the real steps of a validation, or the step run by us.
# With "whole step", every pass runs the step up to its loss.
Way = Literal["replay", "real steps", "dry run", "whole step"]

EMBEDDINGS = (
    "The step compares the model's outputs with each other, so they are embeddings and not class scores. "
    "Pass `target=`, a function (output, batch) -> one score per sample."
)


@dataclass(frozen=True)
class Wish:
    """What the user's options ask of a step. A callback that `needs_score` refuses embeddings."""

    output: str | int | None = None
    whole_output: bool = False  # a `target` function gets it
    needs_score: bool = True


@dataclass(frozen=True)
class CheckedStep:
    """A program, and the way to run it on other samples that passed the check."""

    step: Step
    wish: Wish
    program: Program
    way: Way
    resize: bool = False
    noisy: bool = False  # it passed only within the model's own randomness
    remarks: tuple[str, ...] = ()
    doubt: str | None = None

    @property
    def outline(self) -> tuple[Any, ...]:
        """All that a plan depends on."""
        program = self.program
        calls = [event.module or event.name for event in program.model_events]
        return self.way == "whole step", list(program.aliases), program.supervision(()), calls

    def prepared_in(self, recording: Recording) -> Batch:
        """What the model and the loss got for the samples of another step."""
        program = self.program if recording is self.program.recording else programs_in(recording, self.wish)[0]
        alike = program.size == self.program.size and has_batch_numbers(program.model_events)
        numbers = [list(map(numbers_in, one.model_events)) for one in (program, self.program) if alike]
        if list(program.aliases) != list(self.program.aliases) or numbers[:1] != numbers[1:]:
            raise ProbelightError(
                f"`{self.step.name}` does not call the model in the same way each time. {PASS_FORWARD}"
            )
        return program.prepare(recording.batch)

    def call(self, batch: Batch, prepared: bool = False) -> Call:
        """The call for samples as the step gets them, or for those that are `prepared` already."""
        program = self.program
        if self.way == "whole step":
            return self._through_step(Batch.of(batch.tree["batch"], batch.size) if prepared else batch)
        if not prepared:
            other_sizes = _sizes(batch) != _sizes(program.recording.batch) and has_sizes(
                program.input_events + program.label_events
            )
            with torch.no_grad():
                if self.way == "replay" and not other_sizes:
                    batch = program.prepare(batch, (program.size, batch.size) if self.resize else None)
                else:
                    batch = self.prepared_in(self.step.record(batch)[0])
        call = program.call(self.step.model, batch, self.resize)
        recorded = [x.shape[1:] for x in program.inputs.values() if x.dtype]
        if has_sizes(program.model_events) and recorded != [x.shape[1:] for x in call.arguments.tensors.values()]:
            return self._through_step(call.batch)  # it may hold the length of another batch
        return call

    def _through_step(self, batch: Batch) -> Call:
        use, events = self.program.use, self.program.recording.events
        if use.loss is None:
            raise ProbelightError(
                f"`{self.step.name}` has no loss that we know, and works with its batch's sizes. {PASS_FORWARD}"
            )
        before = sum(event.name in FAMILIES for event in events[: use.loss.number])
        swapped = (
            use.inner.swapped
            if use.inner
            else (first := use.loss.argument(0, "input")) is not None and not first.from_model
        )
        site = LossSite(before + (use.inner.number if use.inner else 0), swapped)

        def catch(tree: Any) -> tuple[Tensor, Tensor]:
            return site.catch(partial(self.step.run, tree))

        read = frozenset().union(*(value.fields for value in self.program.results))
        spare = [path for path in batch.fields if path not in read or (use.labels and path in use.labels.fields)]
        supervision = replace(self.program.supervision(spare), scores_at=())
        labels = caught_labels(batch, self.program.size, catch) if use.supervised else None
        return Call(
            self.step.model,
            lambda tree: catch(tree)[0],
            batch,
            batch,
            None,
            None,
            supervision,
            without_ignored(labels, use),
        )


@torch.no_grad()
def check_step(step: Step, recording: Recording, wish: Wish, can_collect: bool) -> CheckedStep | None:
    """The cheapest way that gives the recorded scores. None if the step does nothing with its batch.

    `can_collect` says whether the probe can be taken from the real steps of a validation.
    """
    if not any(value.fields for event in recording.events if event.in_step for value in event.inputs.values()):
        return None
    programs = programs_in(recording, wish)
    program, failure = programs[0], ""
    if program.use.family == "embeddings" and wish.needs_score and not wish.whole_output:
        raise ProbelightError(EMBEDDINGS)
    for way in _ways(program, can_collect):
        for resize in (True, False) if way != "whole step" and has_sizes(recording.events) else (False,):
            checked = CheckedStep(step, wish, program, way, resize, False, *_describe(step, programs, way))
            try:
                verdict = _check(checked)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                failure = failure or f" ({type(error).__name__}: {str(error).rstrip('.')[:200]})"
                continue
            if verdict != "other":
                return replace(checked, noisy=verdict == "noisy")
    raise ProbelightError(
        f"Our pass does not give the scores of the real `{step.name}`{failure}, so nothing is drawn. A sample's scores "
        f"may depend on the rest of its batch, or on state that the step sets and takes back. {PASS_FORWARD}"
    )


def _ways(program: Program, can_collect: bool) -> list[Way]:
    """The ways that may be right for this program, from the one that runs the least of the user's code."""
    whole: list[Way] = ["whole step"] if program.use.loss else []
    real: list[Way] = ["real steps"] if can_collect else []
    if has_batch_numbers(program.model_events):
        return real + whole  # the real steps show whether those numbers stay the same
    replayed: list[Way] = [] if program.needs_step else ["replay"]
    return replayed + (real or ["dry run"]) + whole


def programs_in(recording: Recording, wish: Wish) -> list[Program]:
    """A program for each use of the model's outputs that fits the wish, the one to explain first."""
    uses = uses_in(recording, look_inside(recording))
    if not uses:
        raise ProbelightError(f"The step gives its batch to no module with parameters that we can see. {PASS_FORWARD}")
    if wish.output is not None:
        has_loss = any(use.loss for use in uses)
        uses = [use for use in uses if wish.output in _names_of(use)] or [
            Use(uses[0].call, None, knows_labels=has_loss)
        ]
    programs = []
    for use in uses:
        unscored = use.family == "embeddings"
        is_output = use.scores is None or output_behind(use.scores).producer is use.call
        whole = (wish.whole_output and (is_output or use.loss is None)) or unscored
        if unscored:
            use = replace(use, call=_first_tower(use, recording), scores=None, inner=None, inner_labels=False)
        programs.append(Program(recording, use, whole, first_view=unscored))
    return programs


def _first_tower(use: Use, recording: Recording) -> Event:
    """The last call on the way from the first view, preferring one that is being trained."""
    events = upstream_events([use.scores]) if use.scores else upstream_events(use.call.results)
    calls = [event for event in events if event.is_model and event.module is not None]
    ends = [call for call in calls if not any(other in calls for other in recording.downstream(call.results))]
    return min(ends, key=lambda call: not any(value.trained for value in call.results), default=use.call)


def _names_of(use: Use) -> list[Hashable]:
    """What `output=` may call the model's output from which these scores come."""
    if use.scores is None:
        return []
    reached = {use.scores, *(value for event in upstream_events([use.scores]) for value in event.inputs.values())}
    return [name for path, x in use.call.outputs.items() if x in reached for name in (trees.dotted(path), *path[-1:])]


def _describe(step: Step, programs: list[Program], way: Way) -> tuple[tuple[str, ...], str | None]:
    """What was chosen, in words, and a warning where the step leaves the choice open."""
    paths = {part: plain_name(path) or "forward" for path, part in step.model.named_modules()}

    def name(use: Use) -> str:
        outputs = _names_of(use)[:1] if len(use.call.outputs) > 1 else []
        module = paths.get(use.call.module or step.model, type(use.call.module).__name__)
        return f"`{module}[{outputs[0]}]`" if outputs else f"`{module}`"

    use, *others = (program.use for program in programs)
    computed = use.scores is not None and output_behind(use.scores).producer is not use.call
    remarks = [
        f"explaining the scores that `{step.name}` computes from the output of {name(use)}."
        if computed
        else f"explaining the output of {name(use)}, called as in `{step.name}`."
    ]
    rivals = list(dict.fromkeys(name(other) for other in others if name(other) != name(use)))
    if rivals and use.loss:
        remarks.append(
            f"the step also uses {', '.join(rivals)}. To explain another output, pass `output=` or `forward=`."
        )
    if way == "real steps":
        remarks.append("the step's preparation cannot be repeated, so the probe is what the model really got.")
    elif way != "replay":
        remarks.append(f"`{step.name}` cannot be replayed on other samples, so it is run on the probe, up to its loss.")
    ties = [
        other for other in others if not use.loss and other.call is not use.call and other.supervised == use.supervised
    ]
    ties = [other for other in ties if _is_trained(other) == _is_trained(use) and use.family != "embeddings"]
    ties = [other for other in ties if use.scores is None or other.scores is not use.scores]
    listed = ", ".join(dict.fromkeys(map(name, [use, *ties])))
    doubt = f"`{step.name}` computes several outputs, with {listed}. The first is explained. {PASS_FORWARD}"
    return tuple(remarks), doubt if ties else None


def _is_trained(use: Use) -> bool:
    return any(value.trained for value in use.call.results)


def _check(checked: CheckedStep) -> str:
    try:
        return _check_beside_strangers(checked, outlying=True)
    except Exception:  # the model may refuse values outside its range
        return _check_beside_strangers(checked, outlying=False)


def _check_beside_strangers(checked: CheckedStep, outlying: bool) -> str:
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
        rows = min(batch.size, CHECKED_ROWS)
        batch = _with_strangers(batch, rows, outlying)
    real = {
        path: sketch[:rows] if len(real) == 1 else sketch[: min(rows, CHECKED_ROWS)] for path, sketch in real.items()
    }
    call, device = checked.call(batch, prepared), device_of(model)
    if program.use.labels is not None and call.labels is not None:
        labels = without_ignored(exact.tree["labels"], program.use)
        if labels is None or not torch.equal(
            call.labels[:rows].flatten().nan_to_num(), labels[:rows].flatten().nan_to_num()
        ):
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


def _with_strangers(batch: Batch, rows: int, outlying: bool) -> Batch:
    """The first `rows` samples, and then altered ones that bring the batch to another size.

    Those are halved or, if `outlying`, far outside the batch's range, so that any statistic of the batch moves.
    """
    extra = batch.take([rows - 1] * (2 + (rows + 2 == batch.size)))

    def altered(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.ndim < 2 or len(tensor) != extra.size:
            return tensor
        shifts = tensor.new_tensor([16, -8, 4][: extra.size]).view(-1, *[1] * (tensor.ndim - 1))
        return tensor + shifts * tensor.nan_to_num(0, 0, 0).abs().max() if outlying else tensor / 2

    return batch.take(range(rows)).join(Batch.of(trees.map_tensors(extra.tree, altered), extra.size))


def _sizes(batch: Batch) -> list[Shape]:
    return [tuple(tensor.shape[1:]) for tensor in batch.tensors.values()]
