"""The three callbacks. Each turns its arguments into an analysis, probes and a `Config`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from probelight.core.attribution import Attribution
from probelight.core.config import Target
from probelight.core.messages import ArgumentError, require_count
from probelight.data.probe import DEFAULT_SIZE, Probe, ProbeSpec, as_probe, named_probes
from probelight.inspection.regions import RegionSpec
from probelight.lightning.hooks import MonitorCallback
from probelight.lightning.options import SharedOptions, config_from, with_shared_options
from probelight.methods.registry import MethodSpec
from probelight.metrics.summary import MetricSpec
from probelight.monitor.analyses.explanations import Explanations
from probelight.monitor.analyses.representations import Representations
from probelight.monitor.analyses.shortcuts import FEWEST_SAMPLES, Shortcuts
from probelight.shortcuts.finding import Finding
from probelight.views.registry import ViewSpec


@with_shared_options
class ExplanationMonitor(MonitorCallback):
    """Explains a fixed probe before training and at each validation, and logs the maps and their statistics.

    Args:
        methods: names or objects from `probelight.methods`. By default Grad-CAM, saliency and SHAP, where they apply,
            with attention relevance for a model with a class token and LayerCAM for a detector.
        probe: a count of validation samples, a `Probe`, or a mapping of names to those.
        target: "auto" (the label if there is one, else the prediction), "label", "predicted", a class, or a function
            (output, batch) -> one score per sample.
        metrics: statistics on top of the default ones.
        faithfulness: whether to measure how far each map can be trusted. It costs four forward passes for each.
        masks: where the objects are, for statistics of localisation: a field of the batch that holds masks or boxes, or
            a function of the batch. By default a field with such a name.
        background: how many validation samples outside the probe SHAP compares with.
        save_dir: keep the raw maps here, for `load_history` and `probelight report`.
        keep: how many of this training's runs `save_dir` holds: the first and the latest ones. By default all.

    Attributes:
        latest: the maps of the last run by method, on the CPU. With named probes the keys are like "hard/gradcam".
    """

    def __init__(
        self,
        methods: Sequence[MethodSpec] | MethodSpec | None = None,
        probe: ProbeSpec = DEFAULT_SIZE,
        *,
        target: Target = "auto",
        metrics: Sequence[MetricSpec] | MetricSpec | None = None,
        faithfulness: bool = True,
        masks: RegionSpec | None = None,
        background: int = 16,
        save_dir: str | os.PathLike[str] | None = None,
        keep: int | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        analysis, probes = Explanations(methods, metrics, masks, background, faithfulness), named_probes(probe)
        self.methods = analysis.methods
        for method in self.methods:
            if method.name in probes:
                raise ArgumentError(f"A probe and a method are both named {method.name!r}. Rename one of them.")
        if keep is not None and save_dir is None:
            raise ArgumentError("`keep` bounds what `save_dir` holds. Pass `save_dir=` too.")
        super().__init__(analysis, probes, config_from(options, target), save_dir, keep)

    @property
    def latest(self) -> dict[str, Attribution]:
        return self._monitor.latest

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Saves the detectors' findings. By now they have run, wherever they stand among the callbacks."""
        detectors = [one for one in trainer.callbacks if isinstance(one, ShortcutDetector)]
        if trainer.is_global_zero:
            self._monitor.reporter.save_findings(
                [found for one in detectors if not one._monitor.config.private for found in one.findings]
            )
        super().on_validation_end(trainer, pl_module)

    on_test_end = on_validation_end


@with_shared_options
class ShortcutDetector(MonitorCallback):
    """At each validation, tests whether predictions depend on a mark, a tint, a texture, a frame, a column or a token.

    Args:
        expected: what the model is meant to use. For images, masks or boxes: a field of the batch by name or position,
            a function of the batch, or one mask for all. For a table or a text, a list of columns or tokens, by name or
            number. Reliance on these never alerts, and reliance on anything else does.
        interventions: your own cues to test, by name. Each is a function (recipients, donors) -> the recipients with
            the donors' cue, on batches of the model's input.
        allow: kinds of cue that the model is meant to use, such as "colour". They are logged, and never alert.
        samples: how many fresh validation samples each run takes.
        stop: end training at the first finding.
        loader: which of several validation loaders the samples come from.

    Attributes:
        findings: one for each cue that has alerted, with its `remedy()`.
    """

    def __init__(
        self,
        expected: RegionSpec | Sequence[str | int] | None = None,
        *,
        interventions: Mapping[str, Callable[[Any, Any], Any]] | None = None,
        allow: str | Sequence[str] = (),
        samples: int = 256,
        stop: bool = False,
        loader: int = 0,
        **options: Unpack[SharedOptions],
    ) -> None:
        probe = Probe(require_count("samples", samples, FEWEST_SAMPLES, 8192), loader=loader)
        self._shortcuts = Shortcuts(expected, stop, interventions, allow)
        self.expected = self._shortcuts.expected
        super().__init__(self._shortcuts, {"": probe}, config_from(options))

    @property
    def findings(self) -> list[Finding]:
        return self._shortcuts.findings


@with_shared_options
class RepresentationMonitor(MonitorCallback):
    """Shows what a few layers have learned, on a fixed sample, before training and at each validation.

    Args:
        layers: their names. By default a few through the depth, the last being what the head reads.
        views: names or objects from `probelight.views`. By default the cheap ones, where they apply.
        also: views on top of those, such as `Concepts`, `ClassImages` and `ProxyTree`.
        probe: a count of validation samples or a `Probe`. A few dozen are too few for these numbers.
    """

    def __init__(
        self,
        layers: str | Sequence[str] | None = None,
        views: Sequence[ViewSpec] | None = None,
        *,
        also: Sequence[ViewSpec] = (),
        probe: int | Probe = 512,
        **options: Unpack[SharedOptions],
    ) -> None:
        if as_probe(probe).worst is not None:
            raise ArgumentError("These views need a fixed sample. Leave `worst=` out of the probe.")
        super().__init__(Representations(layers, views, also), {"": as_probe(probe)}, config_from(options))
