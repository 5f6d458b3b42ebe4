"""All that a plan depends on, in a form that is quick to compare."""

from collections.abc import Iterator
from types import FunctionType, NoneType
from typing import Any

from torch import Tensor, nn

from probelight.core import trees
from probelight.inspection.call import Call

_SETTINGS = {bool, int, float, str, NoneType, FunctionType}


def outline_of(call: Call) -> list[Any]:
    """The form of the inputs, whatever their number, and the model's parts with their settings and weights' forms."""
    fields = call.arguments.fields
    others = [
        (path, x) for path, x in trees.leaves(call.arguments.tree) if type(x) in _SETTINGS and path[:1] not in fields
    ]
    return [call.arguments.signature(), others, *_parts(call.module)]


def _parts(model: nn.Module) -> Iterator[Any]:
    for name, part in model.named_modules(remove_duplicate=False):
        yield name, part, tuple(part._forward_hooks), tuple(part._forward_pre_hooks)
        yield [setting for setting in vars(part).values() if type(setting) in _SETTINGS]
        yield [(x.shape, x.dtype, x.device) for x in part._parameters.values() if isinstance(x, Tensor)]
