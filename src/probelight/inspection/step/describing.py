"""What was chosen from a step, in words."""

from functools import partial

from probelight.inspection.step.checked import Way
from probelight.inspection.step.program import Program
from probelight.inspection.step.recording import Recording
from probelight.inspection.step.uses.use import Use, output_behind, output_names, prominence

WAYS: dict[Way, str] = {
    "real steps": "the step's preparation cannot be repeated, so the probe is what the model really got.",
    "dry run": "the step's preparation cannot be replayed on other samples, so it is run on the probe.",
    "whole step": "the step cannot be replayed on other samples, so each pass runs it up to its loss.",
}


def describe(step: str, programs: list[Program], way: Way) -> tuple[tuple[str, ...], str | None]:
    """Lines of information about the first program, and a warning where the step leaves the choice open."""
    use, *others = (program.use for program in programs)
    name = partial(_name, programs[0].recording)
    if use.scores is not None and output_behind(use.scores).producer is not use.call:
        remarks = [f"explaining the scores that `{step}` computes from the output of {name(use)}."]
    else:
        remarks = [f"explaining the output of {name(use)}, called as in `{step}`."]
    rivals = ", ".join(dict.fromkeys(name(other) for other in others if name(other) != name(use)))
    if rivals and use.loss:
        remarks.append(f"the step also uses {rivals}. To explain another output, pass `output=` or `forward=`.")
    ties = [other for other in others if _is_as_likely(use, other)]
    listed = ", ".join(dict.fromkeys(map(name, [use, *ties])))
    cure = "Pass `output=` or `forward=` for another."
    doubt = f"`{step}` computes several outputs, with {listed}. The first is explained. {cure}" if ties else None
    return (*remarks, *filter(None, [WAYS.get(way)])), doubt


def _name(recording: Recording, use: Use) -> str:
    module = use.call.module
    path = "forward" if module is None else recording.paths.get(module, type(module).__name__) or "forward"
    outputs = output_names(use)[:1] if len(use.call.outputs) > 1 else []
    return f"`{path}[{outputs[0]}]`" if outputs else f"`{path}`"


def _is_as_likely(use: Use, other: Use) -> bool:
    """Whether nothing but their order speaks for `use`: as for two models and no loss, or two heads for one label."""
    if use.loss or use.knows_labels:
        is_another = other.call.module is not use.call.module or output_names(other) != output_names(use)
        return is_another and use.shares_labels_with(other) and prominence(use) == prominence(other)
    is_another = other.call is not use.call and (use.scores is None or other.scores is not use.scores)
    return is_another and use.family != "embeddings" and use.rank == other.rank
