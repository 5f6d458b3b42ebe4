"""Builds method objects from the `methods` argument."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from probelight import methods
from probelight.core.arguments import listed
from probelight.core.messages import ArgumentError, unknown
from probelight.execution.plan import TracedModel
from probelight.methods.base import Method

MethodSpec = str | Method | Callable[..., Any]

DEFAULT_METHODS = ("gradcam", "saliency", "shap")

_EXPORTED = [getattr(methods, name) for name in methods.__all__]
BY_NAME: dict[str, type[Method]] = {kind.default_name: kind for kind in _EXPORTED if hasattr(kind, "default_name")}


def build_methods(specs: MethodSpec | Sequence[MethodSpec] | None) -> list[Method]:
    built = [_build(spec) for spec in (DEFAULT_METHODS if specs is None else listed(specs))]
    if not built:
        raise ArgumentError("`methods` is empty. Name at least one, or leave it out for the default ones.")
    names = [method.name for method in built]
    for name in names:
        if names.count(name) > 1:
            raise ArgumentError(f"Two methods have the duplicate name {name!r}. Give one of them another `name=`.")
    return built


def further_defaults(traced: TracedModel) -> list[Method]:
    """The methods that join the default ones on the models where Grad-CAM is weak."""
    if traced.detects:
        return [methods.LayerCAM()]
    return [methods.AttentionRelevance()] if traced.has_class_token else []


def method_for_mistakes(among: Collection[Method]) -> Method | None:
    """The method that also explains wrong predictions: one that is cheap, and depends on the class."""
    fitting = [method for method in among if method.follows_class]
    preferred = (methods.AttentionRelevance, methods.GradCAM, methods.GradientSHAP, Method)
    return next((method for kind in preferred for method in fitting if isinstance(method, kind)), None)


def _build(spec: object) -> Method:
    if isinstance(spec, Method):
        return spec
    if isinstance(spec, type) and issubclass(spec, Method):
        return spec()
    if isinstance(spec, type) and hasattr(spec, "attribute"):
        return methods.Captum(spec)
    if callable(spec):
        return methods.FunctionMethod(spec)
    if not isinstance(spec, str):
        raise ArgumentError(f"`methods` takes names, method objects, functions and Captum classes, not {spec!r}.")
    if spec not in BY_NAME:
        raise unknown("method", spec, BY_NAME)
    return BY_NAME[spec]()
