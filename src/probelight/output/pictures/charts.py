"""Charts drawn with matplotlib. They avoid pyplot, whose global state belongs to the user."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from probelight.output.pictures import lettering


def new_axes(title: str, size: tuple[float, float] = (5.6, 4.2)) -> Any:
    """The axes of a new figure, whose `size` is in inches."""
    from matplotlib.figure import Figure

    axes = Figure(size, dpi=100, layout="constrained").subplots()
    axes.set_title(title, loc="left", fontweight="bold", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_image(axes: Any) -> Image.Image:
    """Renders the figure of these axes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas: Any = FigureCanvasAgg(axes.figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def switching_curves(title: str, action: str, curves: Mapping[str, Tensor], control: Tensor) -> Image.Image:
    """A chart of each method's deletion or insertion curve, with that of a random order as the control."""
    axes = new_axes(title)
    shares = np.linspace(0, 1, len(control))
    entries = [(axes.plot(shares, curve, linewidth=2.5)[0], name) for name, curve in curves.items()]
    entries.append((axes.plot(shares, control, "--", color="grey", linewidth=2.5)[0], "random order"))
    axes.set(xlabel=f"share of the input {action}, most attributed first", ylabel="mean probability (or score)")
    _legend(axes, entries, "best")
    return as_image(axes)


def embedding_map(
    title: str, points: Tensor, classes: Tensor | None, mistaken: Tensor | None, name: Callable[[Tensor], str]
) -> Image.Image:
    """A scatter plot of the samples, coloured by class or by a continuous label, with a cross on each mistake."""
    from matplotlib import colormaps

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
        _legend(axes.figure, entries, "outside right upper")
    return as_image(axes)


def _legend(owner: Any, entries: list[tuple[Any, str]], place: str) -> None:
    """Adds a legend that shows its texts literally.

    They are set afterwards, because matplotlib would hide those that start with "_", and read "$" as a formula.
    """
    from matplotlib.font_manager import FontProperties

    legend = owner.legend([mark for mark, _ in entries], ["-"] * len(entries), loc=place, frameon=False)
    for text, (_, words) in zip(legend.get_texts(), entries, strict=True):
        font = FontProperties(fname=str(lettering.font_for(words).path), size=10)
        text.set(text=words, parse_math=False, fontproperties=font)
