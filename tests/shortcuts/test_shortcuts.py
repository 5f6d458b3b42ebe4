"""Models whose reliance is known, because their weights are set by hand. The rates come from the benchmark."""

import math

import pytest
import torch
import wandb
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from torch import nn
from torch.utils.data import TensorDataset

from probelight import ExplanationMonitor, ProbelightError, ProbelightWarning, ShortcutDetector
from tests.monitor.test_faults import warned
from tests.support.logs import pixels, read_tensorboard, wandb_records
from tests.support.training import Classifier, Model, Stream, fit, loader, trainer

LABELS = torch.arange(300) % 2
SIGNS = 2.0 * LABELS - 1


class Fixed(Classifier):
    """Its lead for class 1 is `evidence(inputs)`."""

    def __init__(self, evidence, **parts):
        def run(m, x):
            lead = evidence(*([m] if parts else []), x) + 0 * m.unused
            return torch.stack([-lead, lead], 1) / 2

        super().__init__(Model(run, unused=nn.Parameter(torch.zeros(())), **parts))


def scenes():
    """The object, in the middle, tells the class. So does a mark at the top right."""
    images = 0.1 * torch.randn(300, 1, 24, 24)
    images[:, :, 6:18, 6:18] += SIGNS[:, None, None, None] * torch.rand(300, 1, 12, 12)
    images[:, :, 1:4, 20:23] = SIGNS[:, None, None, None]
    return TensorDataset(images, LABELS, torch.tensor([6.0, 6, 18, 18]).expand(300, 4))


def mark(x):
    return 3 * x[:, 0, 1:4, 20:23].mean((1, 2))


def whole_object(x):
    return 6 * x[:, 0, 6:18, 6:18].mean((1, 2))


def score_of(detector, model, data):
    running = trainer(detector)
    running.validate(model, loader(data, 100), verbose=False)
    return float(running.callback_metrics["xai/shortcut/score"])


@pytest.mark.parametrize("wrap", [lambda data: data, Stream], ids=["indexed", "stream"])
def test_a_mark_is_found_with_its_true_effect(wrap):
    detector = ShortcutDetector()
    with warned("predictions depend on the region at rows.*± 0.0%.*`expected=`"):
        score = score_of(detector, Fixed(mark), wrap(scenes()))
    (finding,) = detector.findings
    (top, bottom), (left, right) = finding.where["box"]
    assert (top <= 1, bottom >= 4, left <= 20, right >= 23) == (True,) * 4
    assert score == pytest.approx(finding.effect) == pytest.approx(1 - math.exp(-3), abs=1e-3)


@pytest.mark.parametrize("expected", [None, 2, lambda batch: batch[2]])
def test_a_model_that_ignores_the_mark_is_left_in_peace(expected):
    assert score_of(ShortcutDetector(expected), Fixed(whole_object), scenes()) < (0.2 if expected is None else 1e-6)


def test_expected_parts_never_alert_and_all_others_do():
    corner = torch.zeros(24, 24, dtype=torch.bool)
    corner[1:4, 20:23] = True
    assert score_of(ShortcutDetector(corner), Fixed(mark), scenes()) == pytest.approx(0, abs=1e-6)
    with warned("depend on what lies outside the expected part"):
        score_of(ShortcutDetector(corner), Fixed(whole_object), scenes())


def test_a_finding_is_told_once_everywhere(tmp_path):
    detector, data = ShortcutDetector(), loader(scenes(), 100)
    loggers = [TensorBoardLogger(tmp_path), WandbLogger(save_dir=tmp_path, offline=True)]
    with warned("Epoch 0: predictions depend"):
        fit(detector, model=Fixed(mark), train=data, val=data, max_epochs=3, logger=loggers)
    wandb.finish()
    events, (finding,) = read_tensorboard(loggers[0].log_dir), detector.findings
    assert [event.step for event in events.Scalars("xai/shortcut/score")] == [2, 5, 8]
    assert (pixels(events.Images("xai/shortcut/evidence")[0].encoded_image_string) == finding.picture).all()
    assert finding.region in events.Tensors("xai/shortcut/findings/text_summary")[0].tensor_proto.string_val[0].decode()
    assert [record.alert.text for record in wandb_records(tmp_path) if record.HasField("alert")] == [str(finding)]


def test_stopping_is_opt_in_and_findings_survive_a_resume():
    first, second, data = ShortcutDetector(stop=True), ShortcutDetector(), loader(scenes(), 100)
    with warned("predictions depend"):
        stopped = fit(first, model=Fixed(mark), train=data, val=data, max_epochs=5)
        stopped.save_checkpoint("saved.ckpt")
        fit(second, model=Fixed(mark), train=data, val=data, max_epochs=2, ckpt_path="saved.ckpt")
    assert stopped.current_epoch == 1
    assert second.findings == first.findings


def test_each_run_takes_fresh_samples_and_the_score_can_be_monitored():
    seen, data = [], loader(scenes(), 100)

    def forward(module, batch):
        seen.append((module.current_epoch, set(batch[0][:, 0, 0, 0].tolist())))
        return module(batch[0])

    callbacks = [ShortcutDetector(samples=60, forward=forward), ExplanationMonitor("saliency")]
    fit(*callbacks, EarlyStopping("xai/shortcut/score"), model=Fixed(whole_object), train=data, val=data, max_epochs=2)
    first, second = (set().union(*(values for when, values in seen if when == epoch)) for epoch in (0, 1))
    assert len(first & second) < 30 < len(second)


def table():
    data = TensorDataset(torch.randn(300, 6) + SIGNS[:, None], LABELS)
    data.tensors[0][:, 4] = SIGNS
    data.feature_names = ["a", "b", "c", "d", "<paid|out>", "f"]
    return data


def test_a_leaking_column():
    detector = ShortcutDetector()
    with warned(r'depend on column "<paid\|out>"'):
        score_of(detector, Fixed(lambda x: 4 * x[:, 4] + 0.2 * x.sum(1)), table())
    assert detector.findings[0].where == {"column": 4, "name": "<paid|out>"}
    assert score_of(ShortcutDetector(["<paid|out>"]), Fixed(lambda x: 4 * x[:, 4]), table()) == pytest.approx(0)
    assert score_of(ShortcutDetector(), Fixed(lambda x: x.sum(1)), table()) < 0.05
    with pytest.raises(ProbelightError, match=r"column 'paid'\. Did you mean|Choose from"):
        score_of(ShortcutDetector(["paid"]), Fixed(lambda x: x.sum(1)), table())


def test_a_give_away_token():
    ids = torch.randint(3, 40, (300, 9)).scatter(1, torch.randint(9, (300, 1)), 1 + LABELS[:, None])
    words, vocabulary = nn.Embedding(40, 1), [f"w{number}" for number in range(40)]
    words.weight.data *= 0.1
    words.weight.data[1:3, 0] = torch.tensor([-4, 4])
    model, data = Fixed(lambda m, x: m.words(x).sum((1, 2)), words=words), TensorDataset(ids, LABELS)
    detector = ShortcutDetector(tokenizer=vocabulary)
    with warned("depend on the tokens"):
        assert score_of(detector, model, data) > 0.8
    assert sorted(detector.findings[0].where["tokens"]) == ["w1", "w2"]
    assert score_of(ShortcutDetector(["w1", "w2"], tokenizer=vocabulary), model, data) < 0.02


def test_too_few_samples_give_a_message_and_no_number():
    running = trainer(ShortcutDetector())
    with pytest.warns(ProbelightWarning, match="needs 24 validation samples, and has 10"):
        running.validate(Fixed(mark), loader(TensorDataset(*scenes()[:10])), verbose=False)
    assert "xai/shortcut/score" not in running.callback_metrics
