"""A spectrogram that the model makes of its waveform. That is what its weights see, so it is what is explained."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.inspection.call import Call
from probelight.inspection.graph import node_of, upstream
from probelight.inspection.inputs import Feed
from probelight.inspection.operations import ScoreKeeper
from probelight.inspection.step.uses.losses import Stop
from probelight.inspection.trace import TRACED, Recorder, Trace

TRANSFORM = "stft"


@dataclass(frozen=True)
class Spectrogram(Feed):
    """The first argument of the module `reader`, in its first call."""

    reader: str
    frequency_axis: int

    def given(self, call: Call) -> Tensor:
        return self.convert(call, super().given(call))

    def read(self, call: Call) -> Tensor:
        return self.given(call)

    def others(self, call: Call) -> Batch:
        return call.arguments

    @torch.no_grad()
    def convert(self, call: Call, given: Tensor) -> Tensor:
        """Waveforms become spectrograms, and spectrograms stay as they are."""
        if given.shape[1:] != super().given(call).shape[1:]:
            return given
        found, others = [], call.take([row % call.size for row in range(len(given))])

        def keep(spectrogram: Tensor) -> Tensor:
            found.append(spectrogram)
            raise Stop

        with self._edited(call.module, keep), suppress(Stop):
            Feed(self.path).run(others, given.clone())
        return found[0].detach()

    def run(self, call: Call, explained: Tensor) -> Any:
        with self._edited(call.module, lambda _: explained):
            return call.function(call.arguments.tree)

    def _edited(self, model: nn.Module, edit: Callable[[Tensor], Tensor]) -> Any:
        calls = iter([True])

        def hook(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return (edit(args[0]), *args[1:]) if next(calls, False) else args

        return model.get_submodule(self.reader).register_forward_pre_hook(hook, prepend=True)


def find_spectrogram(call: Call, feed: Feed, traced: Trace) -> Spectrogram | None:
    """The spectrogram as the first module with weights gets it, if the output depends on the waveform by it alone."""
    transforms = [op for op in traced.recorder.operations if op.name == TRANSFORM]
    if type(feed) is not Feed or not transforms or traced.input.ndim > 3:
        return None
    pair, recorder, calls = call.take([0] * TRACED), Recorder(), Counter[str]()
    waveform = feed.read(pair).detach().requires_grad_()
    found: list[tuple[str, Tensor]] = []

    def cut(name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        calls[name] += 1
        first = args[0] if args else None
        is_made = not found and not recorder.depth and any(op.name == TRANSFORM for op in recorder.operations)
        if (
            is_made
            and calls[name] == 1
            and isinstance(first, Tensor)
            and first.is_floating_point()
            and first.ndim in (3, 4)
            and len(first) == TRACED
        ):
            found.append((name, first))
            return (first.detach().requires_grad_().clone(), *args[1:])
        return args

    with ExitStack() as hooks:
        for name, part in call.module.named_modules():
            if next(part.parameters(), None) is not None and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(partial(cut, name)))
        with ScoreKeeper(traced.ignore_detach), recorder:
            output = feed.run(pair, waveform.clone())
    if not found or node_of(waveform) in upstream(map(node_of, trees.tensors(output).values())):
        return None
    (name, spectrogram), frames = found[0], transforms[0].output_shape[-1]
    axes = [axis for axis in range(1, spectrogram.ndim) if spectrogram.shape[axis] > 1][-2:]
    is_time_first = spectrogram.shape[axes[0]] == frames != spectrogram.shape[axes[-1]]
    return Spectrogram(feed.path, name, axes[-1] if is_time_first else axes[0])
