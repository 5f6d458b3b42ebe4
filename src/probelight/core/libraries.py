"""Helpers for optional packages, and for Lightning, which has two package names."""

import sys
from importlib import import_module
from typing import Any

from probelight.core.messages import ArgumentError

_FRAMEWORKS = {"numpy", "torch", "lightning", "lightning_fabric", "pytorch_lightning", "probelight"}


def extra(module: str, package: str, user: str, error: type[Exception] = ArgumentError) -> Any:
    """Imports a module of an optional package, or raises an error that says that `user` needs it."""
    try:
        return import_module(module)
    except ImportError:
        raise error(f"{user} needs {package}. Run `pip install {package}`.") from None


def is_a(instance: Any, class_name: str) -> bool:
    """`isinstance` by name, as each of Lightning's two packages has its own classes."""
    return any(kind.__name__ == class_name for kind in type(instance).__mro__)


def defines(module: Any, method: str) -> bool:
    """Whether the module overrides this method of `LightningModule`."""
    owner = next(kind for kind in type(module).__mro__ if method in vars(kind))
    return callable(getattr(module, method)) and (owner.__name__ != "LightningModule" or method in vars(module))


def is_framework(module: str) -> bool:
    """Whether this Python module belongs to the standard library, NumPy, torch or Lightning."""
    package = module.partition(".")[0]
    return package in _FRAMEWORKS or (package in sys.stdlib_module_names and package != "__main__")
