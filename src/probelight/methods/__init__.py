"""Attribution methods. Each is a formula over `Passes`."""

from probelight.execution.plan import Needs
from probelight.isolation.randomness import private_generator
from probelight.methods.adapters import Captum, FunctionMethod
from probelight.methods.attention import Attention, AttentionRelevance, AttentionRollout
from probelight.methods.backward_rules import LRP, Deconvnet, DeepLIFT, DeepSHAP, GuidedBackprop, GuidedGradCAM
from probelight.methods.base import Method
from probelight.methods.cam import CAM, EigenCAM, GradCAM, GradCAMPlusPlus, HiResCAM, LayerCAM, XGradCAM
from probelight.methods.channel_cam import AblationCAM, ScoreCAM
from probelight.methods.gradient import InputXGradient, Saliency
from probelight.methods.masking import LIME, KernelSHAP, Occlusion
from probelight.methods.paths import IntegratedGradients, SmoothGrad
from probelight.methods.shap import GradientSHAP

__all__ = [
    "CAM",
    "LIME",
    "LRP",
    "AblationCAM",
    "Attention",
    "AttentionRelevance",
    "AttentionRollout",
    "Captum",
    "Deconvnet",
    "DeepLIFT",
    "DeepSHAP",
    "EigenCAM",
    "FunctionMethod",
    "GradCAM",
    "GradCAMPlusPlus",
    "GradientSHAP",
    "GuidedBackprop",
    "GuidedGradCAM",
    "HiResCAM",
    "InputXGradient",
    "IntegratedGradients",
    "KernelSHAP",
    "LayerCAM",
    "Method",
    "Needs",
    "Occlusion",
    "Saliency",
    "ScoreCAM",
    "SmoothGrad",
    "XGradCAM",
    "private_generator",
]
