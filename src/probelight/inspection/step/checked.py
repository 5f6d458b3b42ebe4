"""A recorded step as a way to call the model on any samples."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from probelight.core.batch import Batch
from probelight.core.layout import Shape
from probelight.core.messages import ProbelightError, unknown
from probelight.inspection import names
from probelight.inspection.call import Call
from probelight.inspection.step.batches import prepare_in_batches
from probelight.inspection.step.dry_run import Step
from probelight.inspection.step.program import PASS_FORWARD, Program, caught_labels, without_ignored
from probelight.inspection.step.recording import Event, Recording, upstream_events
from probelight.inspection.step.replay import has_batch_numbers, has_sizes, numbers_in
from probelight.inspection.step.uses.choice import look_inside, uses_in
from probelight.inspection.step.uses.losses import FAMILIES, LossSite
from probelight.inspection.step.uses.partners import with_partner
from probelight.inspection.step.uses.use import Use, output_behind, output_names

# Who prepares the model's inputs: the recorded operations, the real steps of a validation, or the step run by us.
# With "whole step", every pass runs the step up to its loss.
Way = Literal["replay", "real steps", "dry run", "whole step"]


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
    own_size: bool = False  # the model's part works only at the recorded batch size

    @property
    def outline(self) -> tuple[Any, ...]:
        """All that a plan depends on."""
        program = self.program
        calls = [event.name if event.module is None else event.module for event in program.model_events]
        return self.way == "whole step", list(program.aliases), program.supervision(()), calls

    def prepared_in(self, recording: Recording) -> Batch:
        """What the model and the loss got for the samples of another step."""
        program = self.program if recording is self.program.recording else programs_in(recording, self.wish)[0]
        alike = program.size == self.program.size and has_batch_numbers(program.model_events)
        numbers = [list(map(numbers_in, one.model_events)) for one in (program, self.program) if alike]
        outlines = [(list(one.aliases), one.modules) for one in (program, self.program)]
        if outlines[0] != outlines[1] or numbers[:1] != numbers[1:]:
            raise self._irregular()
        return program.prepare(recording.batch)

    def require_same_modules(self, recording: Recording) -> None:
        """Raises if another step calls the model, but not the parts that this one did."""
        called = {event.module for event in recording.events}
        if recording.calls_model and not called.issuperset(self.program.modules):
            raise self._irregular()

    def call(self, batch: Batch, prepared: bool = False) -> Call:
        """The call for samples as the step gets them, or for those that are `prepared` already."""
        program = self.program
        if self.way == "whole step":
            return self._through_step(Batch.of(batch.tree["batch"], batch.size) if prepared else batch)
        if not prepared:
            other_sizes = _sizes(batch) != _sizes(program.recording.batch) and has_sizes(
                program.input_events + program.label_events
            )
            prepare = partial(self._prepare, replays=self.way == "replay" and not other_sizes)
            batch = prepare_in_batches(prepare, program.size, batch) if self.own_size else prepare(batch)
        call = program.call(self.step.model, batch, self.resize, self.own_size)
        recorded = [x.shape[1:] for x in program.inputs.values() if x.dtype]
        if has_sizes(program.model_events) and recorded != [x.shape[1:] for x in call.arguments.tensors.values()]:
            if self.own_size:  # such as the windows of a volume of another size
                with torch.no_grad():
                    some = call.batch.take([row % call.size for row in range(program.size)])
                    return programs_in(self.step.record(some)[0], self.wish)[0].call(
                        self.step.model, batch, False, True
                    )
            return self._through_step(call.batch)  # it may hold the length of another batch
        return call

    @torch.no_grad()
    def _prepare(self, batch: Batch, replays: bool) -> Batch:
        if replays:
            return self.program.prepare(batch, (self.program.size, batch.size) if self.resize else None)
        return self.prepared_in(self.step.record(batch)[0])

    def _irregular(self) -> ProbelightError:
        return ProbelightError(f"`{self.step.name}` does not call the model in the same way each time. {PASS_FORWARD}")

    def _through_step(self, batch: Batch) -> Call:
        use, events = self.program.use, self.program.recording.events
        if use.loss is None:
            raise ProbelightError(
                f"`{self.step.name}` has no loss that we know, and works with its batch's sizes. {PASS_FORWARD}"
            )
        before = sum(event.name in FAMILIES for event in events[: use.loss.number])
        first = use.loss.argument(0, "input")
        swapped = use.inner.swapped if use.inner else first is not None and not first.from_model
        site = LossSite(before + (use.inner.number if use.inner else 0), swapped)

        def catch(tree: Any) -> tuple[Tensor, Tensor]:
            return site.catch(partial(self.step.run, tree))

        read = frozenset().union(*(value.fields for value in self.program.results))
        spare = [path for path in batch.fields if path not in read or (use.labels and path in use.labels.fields)]
        supervision = replace(self.program.supervision(spare), scores_at=())
        labels = caught_labels(batch, self.program.size, catch) if use.supervised else None
        call = Call.through(self.step.model, lambda _, tree: catch(tree)[0], batch)
        return replace(call, supervision=supervision, labels=without_ignored(labels, use))


def programs_in(recording: Recording, wish: Wish) -> list[Program]:
    """A program for each use of the model's outputs that fits the wish, the one to explain first."""
    uses = uses_in(recording, look_inside(recording))
    if not uses:
        raise ProbelightError(f"The step's model gives no output but its loss. {PASS_FORWARD}")
    if wish.output is not None:
        aliases = {
            use: [*output_names(use), recording.paths.get(use.call.module or nn.Module())] for use in uses if use.scores
        }
        named = [use for use in aliases if wish.output in aliases[use]]
        if not named and list(uses[0].call.outputs) == [()]:
            raise unknown("output", str(wish.output), [str(x) for own in aliases.values() for x in own if x])
        uses = named or [Use(uses[0].call, None, knows_labels=any(use.loss for use in uses))]
    programs = []
    for use in uses:
        unscored = use.family == "embeddings"
        is_output = use.scores is None or output_behind(use.scores).producer is use.call
        has_span = wish.output is None and {(name,) for name in names.SPAN_LOGITS} <= use.call.outputs.keys()
        whole = (wish.whole_output and (is_output or use.loss is None)) or unscored or has_span
        if unscored and wish.needs_score and not wish.whole_output and (paired := with_partner(use, recording)):
            programs.append(Program(recording, paired, whole_output=False, first_view=True))
            continue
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


def _sizes(batch: Batch) -> list[Shape]:
    return [tuple(tensor.shape[1:]) for tensor in batch.tensors.values()]
