"""How to call a model that no step shows: by the parameters of its `forward`."""

from collections.abc import Mapping
from typing import Any

import torch

from probelight.core.batch import Batch
from probelight.core.libraries import defines
from probelight.core.messages import ProbelightError, is_out_of_memory
from probelight.inspection.call import Call, parameters_of, takes_keywords
from probelight.inspection.step.program import PASS_FORWARD


def by_signature(module: Any, batch: Batch) -> Call:
    """The call of `forward`, or of the only part, with the fields of the batch that it takes."""
    call = _guessed(module, batch)
    try:
        with torch.no_grad():
            call.function(call.arguments.take([0, 0]).tree)
    except Exception as error:
        if isinstance(error, ProbelightError) or is_out_of_memory(error):
            raise
        raise ProbelightError(
            f"No step shows how the model is called, and it does not take the batch as it is. {PASS_FORWARD}"
        ) from error
    return call


def _guessed(module: Any, batch: Batch) -> Call:
    parts = [child for child in module.children() if next(child.parameters(), None) is not None]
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
