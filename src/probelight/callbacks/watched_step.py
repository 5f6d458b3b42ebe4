"""What the user's step does with a batch: its calls to the model, and what it then gives to the loss."""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import Tensor

from probelight.callbacks.rehearsal import Invocation, Rehearsal, Stop, model_parts
from probelight.engine import trees
from probelight.engine.graph import node_of, upstream
from probelight.engine.watching import Interceptor, Operation, ScoreKeeper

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

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.rehearsal = rehearsal
        self.use: Use | None = None

    def intercept(self, operation: Operation) -> Any:
        name = operation.name
        if self.rehearsal.invocations and not self.rehearsal.depth:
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

    def on_entry(rehearsal: Rehearsal) -> None:
        sources.append(fed_by((rehearsal.invocations[-1].args, rehearsal.invocations[-1].kwargs)))

    def on_exit(rehearsal: Rehearsal) -> None:
        latest = rehearsal.invocations[-1]
        latest.output = trees.map_tensors(latest.output, _marked)
        marks.append({node_of(tensor) for tensor in trees.tensors(latest.output).values()})

    def stop(*args: Any, **kwargs: Any) -> None:
        raise Stop

    def stop_after_model(*args: Any, **kwargs: Any) -> None:
        if rehearsal.invocations and not rehearsal.depth:
            raise Stop

    rehearsal = Rehearsal(model_parts(module), on_entry, on_exit)
    until_used = UntilUsed(rehearsal)
    # Optimizers and other ranks are not the model's, and so not in its scratch state.
    stops = {
        "optimizers": stop,
        "lr_schedulers": stop,
        "all_gather": stop,
        "log": stop_after_model,
        "log_dict": stop_after_model,
    }
    with patch.dict(vars(module), stops):
        try:
            with ScoreKeeper(ignore_detach=True), until_used:
                rehearsal.run(getattr(module, step), tree, loader)
        except Exception:
            if not rehearsal.invocations or not rehearsal.invocations[-1].finished:
                raise
    use = until_used.use
    return WatchedStep(rehearsal.invocations, sources, use, fed_by(use.scores) if use else set(), marks)


def _marked(tensor: Tensor) -> Tensor:
    """A tensor that starts a graph, which shows where it goes."""
    return tensor.data.requires_grad_().clone() if tensor.is_floating_point() else tensor
