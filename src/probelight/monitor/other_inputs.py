"""The inputs beside the main one: their samples, their maps, and each input's share of the attribution."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.layout import Layout
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.naming import Naming
from probelight.execution.passes import Passes
from probelight.execution.plan import Plan
from probelight.inspection.explained import key_of

PARTNER = "partner"


def shown_beside(passes: Passes) -> dict[str, Tensor]:
    """The other inputs as the model got them, and the samples' partners."""
    call = passes.call
    shown = {side.name: side.feed.given(call).detach() for side in passes.plan.sides}
    partner = call.batch.tensors.get(call.supervision.partner or ("",)) if call.supervision else None
    return shown if partner is None else shown | {PARTNER: partner}


def annotated_beside(
    main: AnnotatedSamples, shown: Mapping[str, Tensor], maps: Mapping[str, Attribution], plan: Plan, naming: Naming
) -> dict[str, AnnotatedSamples]:
    """`naming` is the user's. Its normalisation may not fit another input, and is then ignored."""
    found = {}
    for side in plan.sides:
        mask = next((x.others[side.name].mask for x in maps.values() if side.name in x.others), None)
        own = replace(naming, classes=main.naming.classes, features=side.feed.column_names(naming.features))
        found[side.name] = replace(main, inputs=shown[side.name], mask=mask, layout=side.layout, naming=own)
    if PARTNER in shown and (layout := _layout_of(shown[PARTNER], main)):
        found[PARTNER] = replace(main, inputs=shown[PARTNER], mask=None, layout=layout, naming=naming)
    return found


def with_others(maps: Mapping[str, Attribution]) -> dict[str, Attribution]:
    """Each method's maps of the main input, and of the others under keys such as "shap/meta"."""
    flat = {}
    for method, found in maps.items():
        flat[method] = replace(found, others={})
        for name, other in found.others.items():
            flat[f"{method}/{name}"] = replace(
                other, index=found.index, settings=found.settings and replace(found.settings, kind=None)
            )
    return flat


def input_shares(maps: Mapping[str, Attribution]) -> dict[str, float]:
    """Each input's share of the change in the score, by the first method whose values add up to that change."""
    found = next((x for x in maps.values() if x.others and x.completeness_error is not None), None)
    if found is None:
        return {}
    each = {key_of(found.input or ""): found, **found.others}
    sizes = torch.stack([x.values.flatten(1).sum(1).abs().nanmean() for x in each.values()])
    return {
        f"inputs/{name}/share": float(size / sizes.sum())
        for name, size in zip(each, sizes, strict=True)
        if sizes.sum() > 0
    }


def _layout_of(partner: Tensor, main: AnnotatedSamples) -> Layout | None:
    """No trace has read a partner, so it is drawn only where its form leaves little doubt."""
    if (partner.ndim, partner.is_floating_point()) == (main.inputs.ndim, main.inputs.is_floating_point()):
        return main.layout
    if partner.ndim == 2:
        return Layout("table", None) if partner.is_floating_point() else Layout("text", 2)
    return Layout("image", 1) if partner.ndim == 4 and partner.shape[1] in (1, 3) else None
