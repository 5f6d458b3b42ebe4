"""How a batch gets to the output in the user's step, and from that the call that explains the same thing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from probelight.callbacks.packages import defines
from probelight.callbacks.rehearsal import Invocation, Rehearsal, Stop, model_parts
from probelight.engine import trees
from probelight.engine.batch import Batch
from probelight.engine.call import Call, parameters_of, takes_keywords
from probelight.engine.graph import node_of, upstream
from probelight.engine.watching import Interceptor, Operation, ScoreKeeper
from probelight.messages import Messages, ProbelightError

PASS_FORWARD = "Pass `forward=`, a function (module, batch) -> output."

REHEARSED = 5  # samples: more than `x, y = batch` would unpack, and no usual number of channels

Route = Callable[[Any, Batch], Call]


@dataclass(frozen=True)
class StepRoute:
    """The output is that of the last of the step's calls to `callees`."""

    step: str
    loader: int
    callees: tuple[str, ...]
    replay: bool  # the output takes more than that one call, so every pass runs the step up to it
    add_labels: bool  # the batch has only inputs, and the step unpacks a pair

    def __call__(self, module: Any, batch: Batch) -> Call:
        if self.replay:
            return Call.through(module, lambda _, tree: self._rehearse(module, tree, "on_exit").output, batch)
        last = self._rehearse(module, batch.take(range(batch.size)).tree, "on_entry")
        return Call.direct(module, last.callee, last.args, last.kwargs, batch)

    def _rehearse(self, module: Any, tree: Any, moment: str) -> Invocation:
        def stop_at_last(rehearsal: Rehearsal) -> None:
            if len(rehearsal.invocations) == len(self.callees):
                raise Stop

        parts = {module.get_submodule(name) for name in self.callees}
        rehearsal = Rehearsal(parts, **{moment: stop_at_last})  # type: ignore[arg-type]
        invocations = rehearsal.run(
            getattr(module, self.step), _with_labels(tree) if self.add_labels else tree, self.loader
        )
        if len(invocations) != len(self.callees):
            raise ProbelightError(f"`{self.step}` does not call the model in the same way each time. {PASS_FORWARD}")
        return invocations[-1]


def find_route(module: Any, step: str | None, batch: Batch, loader: int, messages: Messages) -> Route:
    failure = None
    unlabelled = len(batch.fields) == 1 and not isinstance(batch.tree, Mapping)
    for add_labels in (False, True)[: 1 + unlabelled] if step else ():
        assert step is not None
        small = batch.take([row % batch.size for row in range(REHEARSED)])
        try:
            invocations, sources = _watch_step(
                module, step, _with_labels(small.tree) if add_labels else small.tree, loader
            )
        except Exception as error:
            failure = failure or error
            continue
        if invocations and (add_labels or not unlabelled or _gets_all_samples(invocations[0])):
            return _route_through(module, step, loader, add_labels, invocations, sources, batch, messages)
    if failure:
        messages.warn(
            f"`{step}` failed on the probe before it called the model ({failure!r}), so the model gets the batch as it "
            f"is, without anything that the step does to it. {PASS_FORWARD}"
        )
    else:
        messages.inform(f"no step shows how the model is called, so it gets the batch as it is. {PASS_FORWARD}")
    return _by_signature


def _route_through(
    module: Any,
    step: str,
    loader: int,
    add_labels: bool,
    invocations: list[Invocation],
    sources: list[set[int]],
    batch: Batch,
    messages: Messages,
) -> StepRoute:
    names = {part: name for name, part in module.named_modules()}
    callees = [names[invocation.callee] for invocation in invocations]
    ends = [place for place in range(len(invocations)) if not any(place in fed for fed in sources)]
    last = ends[0]
    explained = f"`{callees[last] or 'forward'}`"
    if len(ends) > 1:
        others = ", ".join(dict.fromkeys(f"`{callees[place] or 'forward'}`" for place in ends))
        messages.warn(
            f"`{step}` computes several outputs, with {others}. The first is explained. For another: {PASS_FORWARD}"
        )
    elif callees != [""]:
        messages.inform(f"explaining the output of {explained}, called as in `{step}`.")
    replay = bool(sources[last]) or _is_rearranged(invocations[last], batch)
    return StepRoute(step, loader, tuple(callees[: last + 1]), replay, add_labels)


def _watch_step(module: Any, step: str, tree: Any, loader: int) -> tuple[list[Invocation], list[set[int]]]:
    """The step's calls to the model, and for each the earlier ones whose output goes into it."""
    parts = model_parts(module)
    marks: list[set[Any]] = []
    sources: list[set[int]] = []

    def is_covered(part: nn.Module, entered: set[nn.Module]) -> bool:
        inner = [child for child in part.children() if child in parts]
        return (part in entered and part is not module) or (bool(inner) and all(is_covered(x, entered) for x in inner))

    def on_entry(rehearsal: Rehearsal) -> None:
        latest = rehearsal.invocations[-1]
        nodes = upstream(map(node_of, trees.tensors((latest.args, latest.kwargs)).values()))
        sources.append({place for place, own in enumerate(marks) if own & nodes})
        only_part = latest.callee is module and sum(child in parts for child in module.children()) <= 1
        if only_part or is_covered(module, rehearsal.entered):
            raise Stop

    def on_exit(rehearsal: Rehearsal) -> None:
        if is_covered(module, rehearsal.entered):
            raise Stop
        latest = rehearsal.invocations[-1]
        latest.output = trees.map_tensors(latest.output, _marked)
        marks.append({node_of(tensor) for tensor in trees.tensors(latest.output).values()})

    def stop(*args: Any, **kwargs: Any) -> None:
        raise Stop

    rehearsal = Rehearsal(parts, on_entry, on_exit)
    vars(module).update(optimizers=stop, lr_schedulers=stop)  # these reach state that is not the model's
    try:
        with ScoreKeeper(ignore_detach=True), _StopAtLoss(rehearsal):
            rehearsal.run(getattr(module, step), tree, loader)
    except Exception:
        if not rehearsal.invocations or not rehearsal.invocations[-1].finished:
            raise
    return rehearsal.invocations, sources


class _StopAtLoss(Interceptor):
    """Where some weights are never used, a loss or an argmax shows that the output is there."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.rehearsal = rehearsal

    def intercept(self, operation: Operation) -> Any:
        name = operation.name
        consumes_output = name.endswith("loss") or "cross_entropy" in name or name in ("argmax", "numpy", "tolist")
        if consumes_output and self.rehearsal.invocations and not self.rehearsal.depth:
            raise Stop
        return operation.run()


def _marked(tensor: Tensor) -> Tensor:
    """A tensor that starts a graph, which shows where it goes."""
    return tensor.data.requires_grad_().clone() if tensor.is_floating_point() else tensor


def _is_rearranged(invocation: Invocation, batch: Batch) -> bool:
    """Whether the step flattens images or moves the batch axis. The maps are then drawn on the batch's own input."""
    passed = trees.tensors((invocation.args, invocation.kwargs)).values()
    own = {tensor[0].numel() for tensor in batch.tensors.values() if tensor.ndim > 2}
    if any(tensor.ndim == 2 and tensor.shape[1] in own for tensor in passed):
        return True
    return not Batch.of({**dict(enumerate(invocation.args)), **invocation.kwargs}, REHEARSED).fields


def _gets_all_samples(invocation: Invocation) -> bool:
    """False where the step took `batch[0]` of a batch that is a bare tensor."""
    return any(REHEARSED in x.shape[:2] for x in trees.tensors((invocation.args, invocation.kwargs)).values())


def _with_labels(tree: Any) -> tuple[Tensor, Tensor]:
    (inputs,) = trees.tensors(tree).values()
    return inputs, torch.zeros(len(inputs), dtype=torch.long, device=inputs.device)


def _by_signature(module: Any, batch: Batch) -> Call:
    parts = [child for child in module.children() if child in model_parts(module)]
    if not defines(module, "forward") and len(parts) != 1:
        raise ProbelightError(f"The module has no `forward`, and no step shows how to call it. {PASS_FORWARD}")
    callee = module if defines(module, "forward") else parts[0]
    parameters, tree = parameters_of(callee), batch.tree
    if isinstance(tree, Mapping) and takes_keywords(callee, tree):
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return Call.direct(
            module, callee, (), {key: tree[key] for key in tree if takes_any or key in parameters}, batch
        )
    if isinstance(tree, list | tuple) and () not in batch.fields:
        required = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values())
        return Call.direct(module, callee, tree[: max(required, 1)], {}, batch)
    return Call.direct(module, callee, (tree,), {}, batch)
