"""Builds the report's HTML page."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from tqdm.auto import tqdm

from probelight.core.messages import ProbelightError
from probelight.output.history.reading import Entry, load_history
from probelight.output.pictures.colours import colour_table
from probelight.output.pictures.thinning import thinned
from probelight.output.report.frames import Frames, data_url

PICTURE_BYTES = 32e6  # before base64, which adds a third
MOST_FRAMES = 200
# These are zero in a healthy run, and then only take up room.
SHOWN_IF_ANY = ("empty_fraction", "nonfinite_fraction")


def build_report(paths: Sequence[str]) -> str:
    """The self-contained page for one history, or for two side by side."""
    histories = [load_history(path) for path in paths]
    for path, history in zip(paths, histories, strict=True):
        if not history:
            raise ProbelightError(f"{path} has no entries yet. Let the training reach its first step.")
    places = [thinned(len(one), MOST_FRAMES) for one in histories]
    total = sum(map(len, places))
    frames, runs = Frames(PICTURE_BYTES / total), []
    with tqdm(total=total, desc="Drawing", unit=" runs") as bar:
        for path, history, shown in zip(paths, histories, places, strict=True):
            drawn = []
            for place in shown:
                drawn.append(frames.of(history[place]))
                bar.update()
            runs.append({"name": path, "frames": drawn, "left_out": len(history) - len(shown)})
    templates = Environment(
        loader=PackageLoader("probelight.output.report"), autoescape=True, undefined=StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {}  # methods stay in the user's order
    return templates.get_template("report.html").render(
        runs=runs,
        inputs=frames.inputs,
        charts=_charts([list(history) for history in histories]),
        findings=[
            (path, text, png and data_url(png, "png"))
            for path, one in zip(paths, histories, strict=True)
            for text, png in one.findings
        ],
        scales=[[f"#{bytes(colour).hex()}" for colour in colour_table(signed)[::15]] for signed in (False, True)],
    )


def _charts(runs: list[list[Entry]]) -> list[dict[str, Any]]:
    """A line chart of each statistic against the step, with a line for each history, in a box of 100 by 100."""
    last_step = max(max(entry.step for entries in runs for entry in entries), 1)
    charts = []
    for key in sorted({key for entries in runs for entry in entries for key in entry.metrics}):
        series = [[(entry.step, entry.metrics[key]) for entry in entries if key in entry.metrics] for entries in runs]
        values = [value for points in series for _, value in points]
        low, high = min(values), max(values)
        if high == 0 and key.endswith(SHOWN_IF_ANY):
            continue
        lines = [
            " ".join(
                f"{100 * step / last_step:.2f},{100 * (high - value) / (high - low) if high > low else 50:.2f}"
                for step, value in points * (1 + (len(points) == 1))
            )
            for points in series
        ]
        charts.append({"key": key, "low": low, "high": high, "lines": lines, "last_step": last_step})
    return charts
