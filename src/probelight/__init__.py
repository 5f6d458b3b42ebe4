"""PyTorch Lightning callbacks that show what a model looks at while it trains."""

from probelight.callbacks.explanation import ExplanationMonitor
from probelight.callbacks.probe import Probe
from probelight.callbacks.representation import RepresentationMonitor
from probelight.callbacks.shortcut import ShortcutDetector
from probelight.engine.attribution import Attribution
from probelight.explaining import explain
from probelight.history.reading import load_history
from probelight.messages import ProbelightError, ProbelightWarning
from probelight.shortcuts.finding import Finding

__all__ = [
    "Attribution",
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
