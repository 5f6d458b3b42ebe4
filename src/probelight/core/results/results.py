"""What a run found on one probe."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.panels import Panel


@dataclass
class Results:
    """Plain data on the CPU, which is all that output gets. Keys count from the probe's prefix."""

    scalars: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    panels: dict[str, Panel] = field(default_factory=dict)
    alerts: list[tuple[str, str]] = field(default_factory=list)  # title and text
    stop_training: bool = False
    check: str = ""  # in words, how the passes were checked against the real step

    # The maps and what goes with them, by method.
    attributions: dict[str, Attribution] = field(default_factory=dict)
    of_predictions: dict[str, Attribution] = field(default_factory=dict)  # one method's, to show beside mistakes
    samples: AnnotatedSamples | None = None
    of_others: dict[str, Attribution] = field(default_factory=dict)  # under keys such as "shap/meta"
    beside: dict[str, AnnotatedSamples] = field(default_factory=dict)  # the other inputs, by name
    table: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # statistics with a value for each sample
    cuts: dict[str, Tensor] = field(default_factory=dict)  # GrabCut's masks


def attributions_in(by_probe: Mapping[str, Results]) -> dict[str, Attribution]:
    """The maps of all probes, under keys such as "hard/gradcam". A single probe has no name."""
    return {
        f"{probe}/{method}".lstrip("/"): found
        for probe, results in by_probe.items()
        for method, found in (results.attributions | results.of_others).items()
    }
