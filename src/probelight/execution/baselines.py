"""What a sample is compared with. Baselines are `(n, *input shape)`, in the form that is explained."""

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.arguments import TensorSpec, as_tensor
from probelight.core.messages import ArgumentError
from probelight.core.rows import sent, widened
from probelight.execution.passes import Passes
from probelight.inspection.inputs import ImageList


def checked_baselines(given: TensorSpec | None) -> Tensor | None:
    return None if given is None else as_tensor("baselines", given, "of shape (n, *input shape)", 2)


def baselines_for(passes: Passes, given: Tensor | None = None, real: bool = False) -> Tensor:
    """The baselines to use: those given, else the background if `real` is set and there is one, else zeros."""
    if given is not None:
        return as_inputs(passes, given, "baselines")
    if not real or passes.background is None:
        return widened(torch.zeros_like(passes.inputs[:1]))
    shape = passes.inputs.shape[1:]
    background, feed = passes.background, passes.plan.feed
    parts = [background.take([row]) for row in range(background.size)] if isinstance(feed, ImageList) else [background]
    each = map(feed.read, parts)
    return widened(torch.cat([x if x.shape[1:] == shape else F.interpolate(x, shape[1:]) for x in each]))


def as_inputs(passes: Passes, given: Tensor, option: str) -> Tensor:
    """Converts model inputs to the explained form, such as ids to embeddings. `option` names the argument in errors."""
    inputs = passes.plan.feed.convert(passes.call, sent(given.detach(), passes.inputs.device).clone())
    if inputs.shape[1:] != passes.inputs.shape[1:]:
        expected = ", ".join(map(str, passes.inputs.shape[1:]))
        hint = ", or `input=` with the argument that it is for" * (len(passes.call.arguments.tensors) > 1)
        raise ArgumentError(f"`{option}` has shape {tuple(given.shape)}. Pass one of shape (n, {expected}){hint}.")
    return widened(inputs.to(passes.inputs.dtype))


def serves_all(passes: Passes) -> bool:
    """Whether one pass over a baseline serves all samples, because the output depends on the explained input alone."""
    call, plan = passes.call, passes.plan
    alone = list(call.arguments.fields) == [plan.feed.path] and passes.mask is None and not plan.sides
    return alone and call.parameter_names is not None and not callable(plan.objective.target)


@torch.no_grad()
def scores_at(passes: Passes, baselines: Tensor) -> Tensor:
    """Each sample's score with each baseline in its place, as `(baselines, samples)`."""
    if not serves_all(passes):
        return passes.all_scores(
            len(baselines), lambda rows, draws: baselines[draws, None].expand(-1, *passes.inputs[rows].shape)
        )
    task, scores = passes.plan.objective.task, []
    assert task is not None
    for part in baselines.split(passes.chunker.size):
        for logits in passes.runner.logits_of(part, [0] * len(part)):
            repeated = (
                logits.expand(len(passes), *logits.shape) if isinstance(logits, Tensor) else [logits] * len(passes)
            )
            scores.append(task.score(repeated, passes.shared.outcome))
    return widened(torch.stack(scores))
