"""PyTorch Lightning callbacks that show what a model looks at while it trains."""

from probelight.callbacks.explanation import ExplanationMonitor
from probelight.callbacks.probe import Probe
from probelight.callbacks.shortcut import Finding, ShortcutDetector
from probelight.engine.attribution import Attribution
from probelight.explaining import explain
from probelight.messages import ProbelightError, ProbelightWarning

__all__ = [
    "Attribution",
    "ExplanationMonitor",
    "Finding",
    "Probe",
    "ProbelightError",
    "ProbelightWarning",
    "ShortcutDetector",
    "explain",
]
