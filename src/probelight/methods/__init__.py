"""Attribution methods. Each is its formula over the engine's passes."""

from probelight.methods.base import Method
from probelight.methods.cam import GradCAM
from probelight.methods.gradient import Saliency
from probelight.methods.paths import GradientSHAP

__all__ = ["GradCAM", "GradientSHAP", "Method", "Saliency"]
