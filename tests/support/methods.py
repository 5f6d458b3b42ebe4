"""Every method, at a small budget."""

from contextlib import suppress

import torch

from probelight.methods import LIME, Captum, GradientSHAP, IntegratedGradients, KernelSHAP, SmoothGrad
from probelight.methods.registry import BY_NAME

ATTENTION = [name for name in BY_NAME if name.startswith("attention")]


def noisy_backward(score, inputs):
    score(inputs + 0.1 * torch.randn_like(inputs)).sum().backward()
    return inputs.grad


def every_method(without=ATTENTION):
    cheap = [GradientSHAP(8), IntegratedGradients(4), SmoothGrad(3), KernelSHAP(16), LIME(16)]
    methods = {name: kind() for name, kind in BY_NAME.items()} | {method.name: method for method in cheap}
    foreign = [noisy_backward]
    with suppress(ImportError):  # the GPU tests also run where only the core dependencies are installed
        from captum.attr import GradientShap

        foreign.append(Captum(GradientShap, baselines=lambda x: torch.cat([0 * x, x.flip(-1)]).detach()))
    return [method for name, method in methods.items() if name not in without] + foreign
