"""Charts, one figure each. They never touch pyplot, whose state is the user's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor


def new_axes(title: str, size: tuple[float, float] = (5.6, 4.2)) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(size, dpi=100, layout="constrained").subplots()
    axes.set_title(title, loc="left", fontweight="bold", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_image(axes: Any) -> Image.Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas: Any = FigureCanvasAgg(axes.figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def switching_curves(title: str, action: str, curves: Mapping[str, Tensor], control: Tensor) -> Image.Image:
    axes = new_axes(title)
    shares = np.linspace(0, 1, len(control))
    for name, curve in curves.items():
        axes.plot(shares, curve, label=f" {name}", linewidth=2.5)  # a label that starts with "_" would be hidden
    axes.plot(shares, control, "--", color="grey", label=" random order", linewidth=2.5)
    axes.set(xlabel=f"share of the input {action}, most attributed first", ylabel="mean probability (or score)")
    axes.legend(frameon=False)
    return as_image(axes)
