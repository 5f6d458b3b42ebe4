"""Caches the modules before a layer, for passes that differ only from that layer on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch

from probelight.core import trees
from probelight.execution.passes import Passes
from probelight.inspection.layers.choice import Layer
from probelight.inspection.trace import TRACED, Trace
from probelight.isolation.patches import replaced


def finished_by(trace: Trace, layer: Layer, alone: bool = False) -> list[str]:
    """The outermost modules that run once and finish no later than `layer`. With `alone`, they return one tensor."""
    earlier = trace.modules[: trace.modules.index(layer.output_in(trace)) + 1]
    unfit = {output.name for output in trace.modules if output.call or (alone and not output.alone)}
    names = [x.name for x in earlier if x.name not in unfit and not _is_within(layer.path, x.name)]
    return [name for name in names if not any(_is_within(name, other) for other in names)]


class Replay:
    """Makes the first call of each named module return a cached output.

    Nothing is cached if a trial shows that this changes the score, as when a module has side effects.
    """

    def __init__(self, passes: Passes, names: Sequence[str]) -> None:
        self._modules = [passes.call.module.get_submodule(name) for name in names]
        self._inputs: object = None
        self._outputs: list[_Output] = []
        if not self._gives_the_same(passes):
            self._modules, self._outputs = [], []

    @contextmanager
    def for_inputs(self, inputs: object) -> Iterator[None]:
        """Uses the cache for one pass. `inputs` is a key for the model's inputs: a new key clears the cache."""
        if inputs != self._inputs:
            self._inputs, self._outputs = inputs, [_Output() for _ in self._modules]
        with ExitStack() as undo:
            for module, output in zip(self._modules, self._outputs, strict=True):
                undo.enter_context(replaced(module, "forward", partial(output.of, module.forward, count())))
            yield

    def _gives_the_same(self, passes: Passes) -> bool:
        scores = partial(passes.scores, passes.repeated(slice(0, 1), slice(0, TRACED)), slice(0, 1))
        plain = scores()
        try:
            for _ in ("recording", "replaying"):
                with self.for_inputs("trial"):
                    replayed = scores()
            return torch.equal(plain, replayed)
        except Exception:  # a module also fills a list, say, that a later one reads
            return False


class _Output:
    """One module's cached output. Callers get a copy, which is renewed if they edit it in place."""

    def __init__(self) -> None:
        self._kept: Any = None
        self._lent: Any = None
        self._versions: list[int] | None = None

    def of(self, forward: Callable[..., Any], calls: Iterator[int], /, *args: Any, **kwargs: Any) -> Any:
        if next(calls):  # on another input, as in a Siamese network
            return forward(*args, **kwargs)
        if self._kept is None:
            self._kept = trees.map_tensors(forward(*args, **kwargs), torch.clone)
        if self._versions != _versions(self._lent):  # it was edited in place
            self._lent = trees.map_tensors(self._kept, torch.clone)
            self._versions = _versions(self._lent)
        return trees.map_tensors(self._lent, lambda tensor: tensor)  # new containers, as a list may be emptied


def _versions(output: Any) -> list[int]:
    return [tensor._version for tensor in trees.tensors(output).values()]


def _is_within(name: str, other: str) -> bool:
    return name.startswith(f"{other}.")
