"""All that a plan depends on, in a form that is quick to compare."""

from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from probelight.core import trees
from probelight.inspection.call import Call

_SETTINGS = trees.PLAIN | {FunctionType}
_BOOKKEEPING = vars(nn.Module()).keys()
DEPTH = 2  # such as a list in a configuration
LONGEST = 256  # a longer container is data


def outline_of(call: Call) -> list[Any]:
    """The form of the inputs, whatever their number, and the model's parts with their settings and weights' forms."""
    fields = call.arguments.fields
    others = [
        (path, x) for path, x in trees.leaves(call.arguments.tree) if type(x) in _SETTINGS and path[:1] not in fields
    ]
    return [call.arguments.signature(), others, *_parts(call.module)]


def _parts(model: nn.Module) -> Iterator[Any]:
    for name, part in model.named_modules(remove_duplicate=False):
        yield name, type(part), id(part), tuple(part._forward_hooks), tuple(part._forward_pre_hooks)
        yield [_setting(x, DEPTH) for key, x in vars(part).items() if key not in _BOOKKEEPING]
        yield [(x.shape, x.dtype, x.device) for x in part._parameters.values() if isinstance(x, Tensor)]


def _setting(value: Any, depth: int) -> Any:
    """A copy of the plain values in an attribute, be it a flag, a tuple or a configuration. Of others, the type."""
    if type(value) in _SETTINGS or (type(value) is tuple and _SETTINGS.issuperset(map(type, value))):
        return value
    if not depth or isinstance(value, Tensor | nn.Module):
        return type(value)
    members = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    items = members.values() if isinstance(members, Mapping) else members
    return type(value), [_setting(item, depth - 1) for item in items] if len(items) <= LONGEST else None
