"""How to run the model on a batch."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.batch import Batch, plain
from probelight.core.config import Forward
from probelight.core.messages import ArgumentError
from probelight.core.rows import select, sent
from probelight.core.trees import Path
from probelight.inspection import names

Family = Literal["classes", "binary", "values", "unknown", "embeddings", "similarity"]


@dataclass(frozen=True)
class Supervision:
    """What a step shows about the model's output."""

    family: Family | None  # of the loss, if there is any sign of one
    scores_at: Path | None  # in the output
    classes: int | None  # how many the loss sees
    targets: frozenset[Path]  # the arguments that are a loss's target, or that the model does not read
    knows_labels: bool  # the call's `labels` are the only ones, also where there are none
    partner: Path | None = None  # the batch's field with each sample's partner. The call's `labels` are its embedding.


@dataclass(frozen=True)
class Call:
    """The model bound to some samples: `function(arguments.tree)` is its output for those of `batch`."""

    module: nn.Module  # layers are named from here
    function: Callable[[Any], Any]
    arguments: Batch
    batch: Batch  # as the user knows it, labels included
    parameter_names: tuple[str, ...] | None = None  # of positional arguments; None where the whole batch is passed
    aliases: Mapping[Path, list[Hashable]] | None = None  # the arguments' names, where a recorded step gives them
    supervision: Supervision | None = None
    labels: Tensor | None = None  # as the step's loss gets them

    @classmethod
    def through(cls, module: nn.Module, forward: Forward, batch: Batch) -> Self:
        """The call of a function (module, batch) -> output."""
        return cls(module, lambda tree: forward(module, batch.as_loaded(tree)), batch, batch)

    @classmethod
    def direct(
        cls, module: nn.Module, callee: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], batch: Batch
    ) -> Self:
        """The call of `callee`, which is `module` or a part of it, with these arguments."""
        arguments = Batch.of({**dict(enumerate(args)), **kwargs}, batch.size)
        return cls(module, partial(_call_with, callee), arguments, batch, tuple(parameters_of(callee)))

    @property
    def size(self) -> int:
        return self.batch.size

    def take(self, rows: Sequence[int]) -> Self:
        labels = None if self.labels is None else select(self.labels, rows)
        return replace(self, arguments=self.arguments.take(rows), batch=self.batch.take(rows), labels=labels)

    def names_of(self, path: Path) -> list[Hashable]:
        """What a user may call this argument, the most telling name first."""
        if self.aliases is not None:
            return self.aliases[path]
        found = [trees.dotted(path), *path[-1:]]
        if self.parameter_names is not None:
            field = self.arguments.fields[path]
            found += [key[-1] for key, tensor in self.batch.tensors.items() if key and _same(tensor, field)]
            if len(path) == 1 and isinstance(path[0], int):
                found[:0] = self.parameter_names[path[0] : path[0] + 1]
        return found

    def is_passed(self, tensor: Tensor) -> bool:
        """Whether this field of the batch is known to be an input of the model."""
        passed = [x for path, x in self.arguments.fields.items() if not names.is_label(self.names_of(path)[0])]
        return self.parameter_names is not None and any(_same(tensor, x) for x in passed)


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """The parameters of `forward`. TorchScript does not reveal them."""
    forward = getattr(module, "_orig_mod", module).forward
    return {} if isinstance(module, torch.jit.ScriptModule) else inspect.signature(forward).parameters


def takes_keywords(module: nn.Module, batch: Mapping[str, Any]) -> bool:
    """Whether the model takes the mapping's items as keyword arguments, and not the mapping itself."""
    parameters = parameters_of(module)
    return any(name in batch or parameter.kind is parameter.VAR_KEYWORD for name, parameter in parameters.items())


def _call_with(callee: nn.Module, arguments: dict[Any, Any]) -> Any:
    positional = [value for key, value in arguments.items() if isinstance(key, int)]
    return callee(*positional, **{key: value for key, value in arguments.items() if isinstance(key, str)})


def _same(tensor: Tensor, other: Any) -> bool:
    if not isinstance(other, Tensor) or (tensor.dtype, tensor.device) != (other.dtype, other.device):
        return False
    return torch.equal(tensor, other)


def call_for(model: nn.Module, inputs: Any, forward: Forward | None) -> Call:
    """The call for `inputs` as `explain` takes them."""
    device = next((weight.device for weight in model.parameters()), None)
    batch = Batch.of(trees.map_tensors(inputs, partial(_copied_to, device)))
    if batch.size == 0:
        raise ArgumentError("`inputs` is empty. Pass at least one sample.")
    if forward is not None:
        return Call.through(model, forward, batch)
    if isinstance(inputs, Mapping) and takes_keywords(model, inputs):
        return Call.direct(model, model, (), batch.tree, batch)
    return Call.direct(model, model, batch.tree if isinstance(inputs, tuple) else (batch.tree,), {}, batch)


def _copied_to(device: torch.device | None, tensor: Tensor) -> Tensor:
    tensor, device = plain(tensor).detach(), device or tensor.device
    # Pinned memory is read only when the copy's turn comes, and by then the caller may have filled it again.
    is_pinned = device.type == "cuda" and tensor.is_cpu and tensor.is_pinned()
    return sent(tensor.clone() if is_pinned or tensor.device == device else tensor, device)
