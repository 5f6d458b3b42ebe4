"""One small, closely watched pass. The input's layout, the score and the layers are all worked out from it."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from probelight.core import trees
from probelight.core.layout import Shape
from probelight.inspection.call import Call
from probelight.inspection.graph import node_of, upstream
from probelight.inspection.inputs import Feed
from probelight.inspection.operations import Interceptor, Operation, ScoreKeeper, Squash

TRACED = 2  # samples in the pass. With one, a model's `squeeze()` would drop the batch axis.
WEIGHTED = {"linear"} | {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}


@dataclass(frozen=True)
class ModuleOutput:
    """What one call of a module returned in the trace."""

    name: str
    module: nn.Module
    call: int  # 0 for the module's first call in the pass
    shape: Shape
    edge: GradientEdge
    alone: bool  # the module returns no other tensor
    tensors_made: int  # in the pass until then
    depth: int  # the operations with weights until then


@dataclass(frozen=True)
class SizedOperation:
    name: str
    input_shape: Shape
    output_shape: Shape

    @property
    def may_attend(self) -> bool:
        return "attention" in self.name or (self.name == "softmax" and len(self.input_shape) > 2)


class Recorder(Interceptor):
    """Notes the operations that the input goes through. The weights are detached, so these are those with a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[SizedOperation] = []
        self.appended_tokens: dict[int, tuple[int, int]] = {}  # length -> (patch tokens in it, tokens after those)
        self.bytes: list[int] = []  # of each new tensor
        self.depth = 0
        self.mixes_samples = False

    def intercept(self, operation: Operation) -> Any:
        result = operation.run()
        output = result[0] if isinstance(result, tuple) and result else result
        source = operation.input
        if not isinstance(output, Tensor) or not output.requires_grad:
            return result
        if output is not source and output._base is None:
            self.bytes.append(output.numel() * output.element_size())
        if isinstance(source, Tensor) and not output.is_nested:
            self.operations.append(SizedOperation(operation.name, tuple(source.shape), tuple(output.shape)))
        self.depth += operation.name in WEIGHTED
        if operation.name in ("cat", "concat", "concatenate") and output.ndim == 3:
            self.note_tokens([part.shape[1] for part in operation.argument(0, "tensors")], output.shape[1])
        if operation.name == "batch_norm" and operation.argument(5, "training"):
            self.mixes_samples = True
        return result

    def note_tokens(self, lengths: list[int], total: int) -> None:
        if total != sum(lengths):
            return  # joined along another axis
        longest = lengths.index(max(lengths))
        # Register tokens are put in behind the class token, by cutting the patches off and joining them on again.
        patches, after = self.appended_tokens.get(lengths[longest], (lengths[longest], 0))
        self.appended_tokens[total] = (patches, after + sum(lengths[longest + 1 :]))


@dataclass(frozen=True)
class Trace:
    """A watched pass over one sample, repeated, with its autograd graph."""

    input: Tensor
    output: Any
    squashes: list[Squash]
    modules: list[ModuleOutput]  # in the order in which they finish, so a block comes after its parts
    recorder: Recorder
    ignore_detach: bool
    memory_format: torch.memory_format

    @property
    def differentiable(self) -> bool:
        return node_of(self.input) in upstream(map(node_of, trees.tensors(self.output).values()))


def trace(call: Call, feed: Feed) -> Trace:
    plain = _channels_last_trace(call, feed) or _trace(call, feed, ignore_detach=False)
    if plain.differentiable:
        return plain
    # Only now is `detach()` overruled: where there is another path, it is part of the model (a straight-through step).
    try:
        return _trace(call, feed, ignore_detach=True)
    except RuntimeError:
        return plain  # the model needs its `detach()`, as for an `out=` argument


def first_activation(output: Any) -> tuple[trees.Path, Tensor] | None:
    """What stands for a module's output when it returns several things, as an RNN does."""
    return next(((path, x) for path, x in trees.tensors(output).items() if x.is_floating_point()), None)


def _channels_last_trace(call: Call, feed: Feed) -> Trace | None:
    """On a CPU, convolutions are a fifth faster with the channels last in memory. Not every model can take that."""
    given = feed.given(call)
    if type(feed) is not Feed or (given.ndim, given.dtype, given.device.type) != (4, torch.float32, "cpu"):
        return None
    if not any(isinstance(part, nn.Conv2d) for part in call.module.modules()):
        return None
    try:
        found = _trace(call, feed, False, torch.channels_last)
    except RuntimeError:  # such as from a `view`
        return None
    return None if any(operation.name == "as_strided" for operation in found.recorder.operations) else found


def _trace(
    call: Call, feed: Feed, ignore_detach: bool, memory_format: torch.memory_format = torch.preserve_format
) -> Trace:
    call = call.take([0] * TRACED)
    explained = feed.read(call).detach().requires_grad_()
    modules: list[ModuleOutput] = []
    calls: Counter[str] = Counter()
    keeper, recorder = ScoreKeeper(ignore_detach), Recorder()

    def record(name: str, module: nn.Module, _: Any, output: Any) -> None:
        with torch._C.DisableTorchFunction():  # these are our operations, not the model's
            found = first_activation(output)
            if found and found[1].requires_grad and not found[1].is_nested:
                shape, edge = tuple(found[1].shape), get_gradient_edge(found[1])
                alone = len(trees.tensors(output)) == 1
                so_far = (len(recorder.bytes), recorder.depth)
                modules.append(ModuleOutput(name, module, calls[name], shape, edge, alone, *so_far))
        calls[name] += 1

    with ExitStack() as stack:
        for name, part in call.module.named_modules():
            if name and not isinstance(part, torch.jit.ScriptModule):
                stack.enter_context(part.register_forward_hook(partial(record, name)))
        fed = explained.clone(memory_format=memory_format)
        with keeper, recorder:
            output = feed.run(call, fed)
    return Trace(explained, output, keeper.squashes, modules, recorder, ignore_detach, memory_format)
