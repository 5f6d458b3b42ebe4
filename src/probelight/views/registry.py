"""Builds view objects from the `views` argument."""

import inspect
from collections.abc import Sequence

from probelight import views
from probelight.core.arguments import listed
from probelight.core.messages import ArgumentError, unknown
from probelight.views.base import View

ViewSpec = str | View

DEFAULT_VIEWS = ("linear_probe", "similarity", "dead_units", "filters", "feature_maps", "top_patches", "embedding")
_EXPORTED = [getattr(views, name) for name in views.__all__]
BY_NAME: dict[str, type[View]] = {kind.name: kind for kind in _EXPORTED if hasattr(kind, "name")}


def build_views(specs: ViewSpec | Sequence[ViewSpec] | None) -> list[View]:
    return [_build(spec) for spec in listed(specs)]


def _build(spec: object) -> View:
    if isinstance(spec, View):
        return spec
    if not isinstance(spec, str) or spec not in BY_NAME:
        raise unknown("view", str(spec), BY_NAME)
    kind = BY_NAME[spec]
    if any(parameter.default is parameter.empty for parameter in inspect.signature(kind).parameters.values()):
        raise ArgumentError(f"The view {spec!r} takes arguments. Pass `probelight.views.{kind.__name__}(...)`.")
    return kind()
