"""How a batch gets to the output in the user's step, and from that the call that explains the same thing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.libraries import defines
from probelight.core.messages import Messages, ProbelightError
from probelight.core.trees import Path
from probelight.inspection.call import Call, parameters_of, takes_keywords
from probelight.inspection.graph import only_source, operation_name
from probelight.inspection.outputs import KEEPS_ORDER
from probelight.inspection.step.dry_run import DryRun, Invocation, Stop, model_parts
from probelight.inspection.step.watching import UntilUsed, Use, WatchedStep, watch_step

PASS_FORWARD = "Pass `forward=`, a function (module, batch) -> output."

DRY_RUN_SIZE = 7  # samples: more than `x, y = batch` would unpack, and no usual number of channels
_SAME_SCORES = (KEEPS_ORDER - {"Add"}) | {"Softmax", "LogSoftmax", "Sigmoid"}


@dataclass(frozen=True)
class CallPath:
    """The output is that of the last of the step's calls to `callees`, or what the step makes of it for its loss."""

    step: str
    loader: int
    add_labels: bool  # the batch has only inputs, and the step unpacks a pair
    callees: tuple[str, ...]
    fields: frozenset[Path] | None  # of the last call's arguments. None where every pass must replay the step.
    to_loss: bool
    label_path: Path | None  # the field that the loss gets as labels
    own_labels: bool  # the loss gets labels that the step has made

    def __call__(self, module: Any, batch: Batch) -> Call:
        call = None
        if self.fields is not None:
            last = self._until_last(module, batch.take(range(batch.size)).tree, run_it=False)
            call = Call.direct(module, last.callee, last.args, last.kwargs, batch)
        if call is None or call.arguments.fields.keys() != self.fields:  # a constant may be as long as the batch
            call = Call.through(module, self._replay, batch)
        if not self.own_labels:
            return replace(call, label_path=self.label_path)
        with torch.no_grad():
            rows = torch.arange(batch.size).split(DRY_RUN_SIZE)
            labels: list[Any] = [self._until_used(module, batch.take(some.tolist()).tree).labels for some in rows]
        return replace(
            call,
            labels=torch.cat([own.reshape(len(some), *own.shape[1:]) for own, some in zip(labels, rows, strict=True)]),
        )

    def _replay(self, module: Any, tree: Any) -> Any:
        return (
            self._until_used(module, tree).scores
            if self.to_loss
            else self._until_last(module, tree, run_it=True).output
        )

    def _until_last(self, module: Any, tree: Any, run_it: bool) -> Invocation:
        def stop_at_last(dry_run: DryRun) -> None:
            if len(dry_run.invocations) == len(self.callees):
                raise Stop

        parts = self._parts(module)
        dry_run = DryRun(parts, on_exit=stop_at_last) if run_it else DryRun(parts, on_entry=stop_at_last)
        invocations = self._dry_run(dry_run, module, tree)
        if len(invocations) != len(self.callees):
            raise self._irregular()
        return invocations[-1]

    def _until_used(self, module: Any, tree: Any) -> Use:
        dry_run = DryRun(self._parts(module))
        watcher = UntilUsed(dry_run)
        with watcher:
            self._dry_run(dry_run, module, tree)
        if watcher.use is None:
            raise self._irregular()
        return watcher.use

    def _parts(self, module: Any) -> set[Any]:
        return {module.get_submodule(name) for name in self.callees}

    def _dry_run(self, dry_run: DryRun, module: Any, tree: Any) -> list[Invocation]:
        return dry_run.run(getattr(module, self.step), _with_labels(tree) if self.add_labels else tree, self.loader)

    def _irregular(self) -> ProbelightError:
        return ProbelightError(f"`{self.step}` does not call the model in the same way each time. {PASS_FORWARD}")


def find_call_path(module: Any, step: str | None, batch: Batch, loader: int, messages: Messages) -> CallPath | None:
    """None where no step shows the way."""
    failure = None
    unlabelled = len(batch.fields) == 1 and not isinstance(batch.tree, Mapping)
    small = batch.take([row * batch.size // DRY_RUN_SIZE for row in range(DRY_RUN_SIZE)])
    for add_labels in (False, True)[: 1 + unlabelled] if step else ():
        assert step is not None
        tree = small.take(range(DRY_RUN_SIZE)).tree
        try:
            watched = watch_step(module, step, _with_labels(tree) if add_labels else tree, loader)
        except Exception as error:
            failure = failure or error
            continue
        if watched.invocations and (add_labels or not unlabelled or _gets_all_samples(watched.invocations[0])):
            return _path_through(module, step, loader, add_labels, watched, small, messages)
    if failure:
        messages.warn(
            f"`{step}` failed on the probe before it called the model ({failure!r}), so the model gets the batch as it "
            f"is, without anything that the step does to it. {PASS_FORWARD}"
        )
    else:
        messages.inform(f"no step shows how the model is called, so it gets the batch as it is. {PASS_FORWARD}")
    return None


def _path_through(
    module: Any, step: str, loader: int, add_labels: bool, watched: WatchedStep, small: Batch, messages: Messages
) -> CallPath:
    names = {part: name for name, part in module.named_modules()}
    callees = [names[invocation.callee] for invocation in watched.invocations]
    use = watched.use if watched.used else None
    to_loss = use is not None and use.scores.shape[:1] == (DRY_RUN_SIZE,) and _is_computed(use.scores, watched)
    ends = sorted(watched.used) or [n for n in range(len(callees)) if not any(n in fed for fed in watched.sources)]
    last = len(callees) - 1 if to_loss else ends[0]
    if to_loss:
        messages.inform(f"explaining the scores that `{step}` computes from the model's output.")
    elif len(ends) > 1:
        others = ", ".join(dict.fromkeys(f"`{callees[place] or 'forward'}`" for place in ends))
        messages.warn(f"`{step}` computes several outputs, with {others}. The first is explained. {PASS_FORWARD}")
    elif callees != [""]:
        messages.inform(f"explaining the output of `{callees[last] or 'forward'}`, called as in `{step}`.")
    fields = None if to_loss or watched.sources[last] else _fields_of(watched.invocations[last], small)

    labels = use.labels if use and not add_labels else None
    if labels is not None and (labels.requires_grad or labels.shape[:1] != (DRY_RUN_SIZE,)):
        labels = None  # another model's output, or flattened
    same = [path for path, field in small.tensors.items() if labels is not None and _same_numbers(field, labels)]
    own_labels = labels is not None and not same
    return CallPath(
        step, loader, add_labels, tuple(callees[: last + 1]), fields, to_loss, next(iter(same), None), own_labels
    )


def _is_computed(scores: Tensor, watched: WatchedStep) -> bool:
    """False where the scores are a call's output in another shape, or its softmax."""
    node, outputs = scores.grad_fn, set().union(*watched.marks)
    while node is not None and node not in outputs:
        if only_source(node) is None or operation_name(node) not in _SAME_SCORES:
            return True
        node = only_source(node)
    return False


def _fields_of(invocation: Invocation, small: Batch) -> frozenset[Path] | None:
    """None where the step flattens images, moves the batch axis or makes a state for the batch, as for an RNN."""
    arguments = Batch.of({**dict(enumerate(invocation.args)), **invocation.kwargs}, DRY_RUN_SIZE)
    image_sizes = {tensor[0].numel() for tensor in small.tensors.values() if tensor.ndim > 2}
    for path, tensor in trees.tensors(arguments.tree).items():
        listed = any(path[: len(field)] == field for field in arguments.fields)
        if (tensor.ndim == 2 and tensor.shape[1] in image_sizes) or (not listed and DRY_RUN_SIZE in tensor.shape):
            return None
    return frozenset(arguments.fields) or None


def _same_numbers(field: Tensor, labels: Tensor) -> bool:
    return field.numel() == labels.numel() and bool((field.flatten().to(labels) == labels.flatten()).all())


def _gets_all_samples(invocation: Invocation) -> bool:
    """False where the step took `batch[0]` of a batch that is a bare tensor."""
    return any(DRY_RUN_SIZE in x.shape[:2] for x in trees.tensors((invocation.args, invocation.kwargs)).values())


def _with_labels(tree: Any) -> tuple[Tensor, Tensor]:
    (inputs,) = trees.tensors(tree).values()
    return inputs, torch.zeros(len(inputs), dtype=torch.long, device=inputs.device)


def by_signature(module: Any, batch: Batch) -> Call:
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
