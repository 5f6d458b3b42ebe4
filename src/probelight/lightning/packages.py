"""Lightning comes as two packages with separate classes. A callback must be an instance of both."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING


def _installed() -> list[ModuleType]:
    packages = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages.append(import_module(name))
        except ImportError:
            continue
    if not packages:
        raise ImportError("probelight needs Lightning. Run `pip install pytorch-lightning`.")
    return packages


PACKAGES = _installed()

if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:

    class Callback(*(package.Callback for package in PACKAGES)):
        pass


__all__ = ["PACKAGES", "Callback"]
