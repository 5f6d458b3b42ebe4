import pytest
import torch
from scipy import stats
from torch.utils.data import TensorDataset

from probelight import ShortcutDetector
from probelight.core.intervals import critical_t
from probelight.shortcuts.swapping import Intervention
from tests.monitor.test_faults import warned
from tests.shortcuts.test_shortcuts import LABELS, SIGNS, Fixed, score_of


@pytest.mark.parametrize("degrees", [1, 2, 3, 7, 8, 30, 169, 5000])
@pytest.mark.parametrize("level", [0.9, 0.99])
def test_critical_values_match_scipy(level, degrees):
    assert critical_t(level, degrees) == pytest.approx(stats.t.ppf((1 + level) / 2, degrees), rel=1e-9)


def test_a_findings_interval_is_students(monkeypatch):
    def lost(self, probabilities, rows):
        """Only a donor of the other class costs anything."""
        return torch.linspace(0.5, 1, len(rows)) * (probabilities.argmax(1) != self.classes[rows])

    monkeypatch.setattr(Intervention, "lost", lost)
    detector, table = (
        ShortcutDetector(expected=[1], samples=24),
        torch.stack([SIGNS * (1 + torch.rand(300)), torch.randn(300)], 1),
    )
    with warned("predictions depend on"):
        score_of(detector, Fixed(lambda x: 3 * x[:, 0]), TensorDataset(table, LABELS))
    (finding,) = detector.findings
    interval = stats.ttest_1samp(torch.linspace(0.5, 1, finding.samples), 0).confidence_interval(0.99)
    assert finding.uncertainty == pytest.approx((interval.high - interval.low) / 2, rel=1e-5)
