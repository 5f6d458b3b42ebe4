"""What the user's step does with a batch: its calls to the model, and what it then gives to the loss."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from probelight.core import trees
from probelight.inspection.graph import node_of, upstream
from probelight.inspection.operations import Interceptor, Operation, ScoreKeeper
from probelight.inspection.step.dry_run import DryRun, Invocation, Stop, model_parts
from probelight.isolation.patches import replaced

_DECISIONS = {"argmax", "topk"}
# Once values leave torch, the step is reporting and may write files.
_EXITS = {"numpy", "tolist", "item", "cpu", "untyped_storage", "reduce_ex", "repr", "format"}


@dataclass(frozen=True)
class Use:
    """The first use of the output: by a loss, which also shows the labels, or by an argmax."""

    scores: Tensor
    labels: Tensor | None


class UntilUsed(Interceptor):
    """Stops the step there."""

    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self.dry_run = dry_run
        self.use: Use | None = None

    def intercept(self, operation: Operation) -> Any:
        name = operation.name
        if self.dry_run.invocations and not self.dry_run.depth:
            is_loss = name.endswith("loss") or "cross_entropy" in name or name == "kl_div"
            if is_loss or name in _DECISIONS:
                labels = operation.argument(1, "target") if is_loss and name != "kl_div" else None
                self.use = Use(operation.input, labels if isinstance(labels, Tensor) else None)
            if self.use or name in _EXITS:
                raise Stop
        return operation.run()


@dataclass(frozen=True)
class WatchedStep:
    invocations: list[Invocation]
    sources: list[set[int]]  # for each invocation, the earlier ones whose output goes into it
    use: Use | None
    used: set[int]  # the invocations whose output goes into that use
    marks: list[set[Any]]  # the graph nodes of each invocation's output


def watch_step(module: Any, step: str, tree: Any, loader: int) -> WatchedStep:
    marks: list[set[Any]] = []
    sources: list[set[int]] = []

    def fed_by(tree: Any) -> set[int]:
        nodes = upstream(map(node_of, trees.tensors(tree).values()))
        return {place for place, own in enumerate(marks) if own & nodes}

    def on_entry(dry_run: DryRun) -> None:
        sources.append(fed_by((dry_run.invocations[-1].args, dry_run.invocations[-1].kwargs)))

    def on_exit(dry_run: DryRun) -> None:
        latest = dry_run.invocations[-1]
        latest.output = trees.map_tensors(latest.output, _marked)
        marks.append({node_of(tensor) for tensor in trees.tensors(latest.output).values()})

    def stop(*args: Any, **kwargs: Any) -> None:
        raise Stop

    def stop_after_model(*args: Any, **kwargs: Any) -> None:
        if dry_run.invocations and not dry_run.depth:
            raise Stop

    dry_run = DryRun(model_parts(module), on_entry, on_exit)
    until_used = UntilUsed(dry_run)
    # Optimizers and other ranks are not the model's, and so not in its snapshot state.
    stops = {
        "optimizers": stop,
        "lr_schedulers": stop,
        "all_gather": stop,
        "log": stop_after_model,
        "log_dict": stop_after_model,
    }
    with ExitStack() as undo:
        for name in filter(partial(hasattr, module), stops):
            undo.enter_context(replaced(module, name, stops[name]))
        try:
            with ScoreKeeper(ignore_detach=True), until_used:
                dry_run.run(getattr(module, step), tree, loader)
        except Exception:
            if not dry_run.invocations or not dry_run.invocations[-1].finished:
                raise
    use = until_used.use
    return WatchedStep(dry_run.invocations, sources, use, fed_by(use.scores) if use else set(), marks)


def _marked(tensor: Tensor) -> Tensor:
    """A tensor that starts a graph, which shows where it goes."""
    return tensor.data.requires_grad_().clone() if tensor.is_floating_point() else tensor
