"""PyTorch Lightning callbacks that show what a model looks at while it trains."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probelight.core.attribution import Attribution
from probelight.core.messages import ProbelightError, ProbelightWarning
from probelight.data.probe import Probe
from probelight.monitor.explainer import Explainer, explain
from probelight.output.history.reading import load_history
from probelight.shortcuts.finding import Finding

if TYPE_CHECKING:
    from probelight.lightning.callbacks import ExplanationMonitor, RepresentationMonitor, ShortcutDetector

__all__ = [
    "Attribution",
    "Explainer",
    "ExplanationMonitor",
    "Finding",
    "Probe",
    "ProbelightError",
    "ProbelightWarning",
    "RepresentationMonitor",
    "ShortcutDetector",
    "explain",
    "load_history",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports what needs Lightning or torchmetrics on first use, because those take seconds."""
        if name in ("metrics", "views"):
            return import_module(f"probelight.{name}")
        if name in __all__:
            return getattr(import_module("probelight.lightning.callbacks"), name)
        raise AttributeError(f"module 'probelight' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
