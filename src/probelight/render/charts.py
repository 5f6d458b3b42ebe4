"""Charts, one figure each. They never touch pyplot, whose state is the user's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from probelight.render import lettering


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


def embedding_map(
    title: str, points: Tensor, classes: Tensor | None, mistaken: Tensor | None, name: Callable[[Tensor], str]
) -> Image.Image:
    from matplotlib import colormaps
    from matplotlib.font_manager import FontProperties

    axes = new_axes(title, (7.2, 5.4))
    axes.set(xticks=[], yticks=[], aspect="equal", adjustable="datalim")
    entries = []
    if classes is None or classes.is_floating_point():
        dots = axes.scatter(*points.T, s=16, c=classes)
        if classes is not None:
            axes.figure.colorbar(dots, label="label")
    else:
        for place, one in enumerate(torch.unique(classes)):
            colour = colormaps["tab20"]((2 * place + place // 10) % 20)  # the ten strong colours first
            dots = axes.scatter(*points[classes == one].T, s=16, color=colour)
            entries += [(dots, lettering.shortened(name(one), 150))] * (place < 20)
    if mistaken is not None and mistaken.any():
        entries.append((axes.scatter(*points[mistaken].T, s=34, marker="x", color="black", linewidths=0.8), "mistake"))
    if entries:
        legend = axes.figure.legend(
            [dots for dots, _ in entries], ["-"] * len(entries), loc="outside right upper", frameon=False
        )
        for text, (_, words) in zip(legend.get_texts(), entries, strict=True):
            text.set(
                text=words,
                parse_math=False,
                fontproperties=FontProperties(fname=str(lettering.font_for(words).path), size=10),
            )
    return as_image(axes)
