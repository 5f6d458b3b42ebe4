import io
import subprocess
import sys

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.nn import functional as F
from torch.testing import assert_close

from probelight import ExplanationMonitor, ProbelightWarning
from tests.support.logs import read_tensorboard
from tests.support.training import Classifier, Images, Runs, Stream, fit, loader, trainer


def saved(monitor, **options):
    fit(monitor, **options).save_checkpoint("saved.ckpt")
    return "saved.ckpt"


def test_a_resumed_run_has_the_same_probe_and_axis(tmp_path, caplog):
    first, second = ExplanationMonitor(every_n_validations=2), ExplanationMonitor(every_n_validations=2)
    checkpoint, runs = saved(first, max_epochs=3, logger=TensorBoardLogger(tmp_path, version=0)), Runs(second)
    fit(second, runs, max_epochs=5, ckpt_path=checkpoint, logger=TensorBoardLogger(tmp_path, version=0))
    assert torch.equal(runs.maps[0]["shap"].values, first.latest["shap"].values)
    events = read_tensorboard(tmp_path / "lightning_logs/version_0")
    assert [event.step for event in events.Scalars("val_loss")] == [3, 7, 11, 15, 19]
    assert [event.step for event in events.Scalars("xai/seconds")] == [0, 3, 11, 12, 19]
    assert [event.step for event in events.Scalars("xai/shap/drift")] == [3, 11, 19]
    assert "taken again" not in caplog.text


def test_the_state_is_small_plain_and_loads_without_probelight():
    checkpoint = saved(ExplanationMonitor(["saliency"], 3000), val=loader(Images(3000), 1000))
    state, encoded = torch.load(checkpoint)["callbacks"]["ExplanationMonitor[xai]"], io.BytesIO()
    torch.save(state, encoded)
    assert state == {
        "version": 1,
        "validations": 1,
        "fingerprints": {"xai": state["fingerprints"]["xai"]},
        "history": None,
    }
    assert len(encoded.getvalue()) < 2000
    code = f"import sys, torch; sys.modules['probelight'] = None; torch.load({checkpoint!r}, weights_only=True)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_state_from_a_newer_version_is_named():
    with pytest.warns(ProbelightWarning, match="version 99.*Upgrade"):
        ExplanationMonitor().load_state_dict({"version": 99})


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Stream], ids=["indexed", "stream"])
def test_other_data_after_a_resume_is_announced(wrap, caplog):
    checkpoint = saved(ExplanationMonitor(), val=loader(wrap(Images()), 24))
    fit(ExplanationMonitor(), val=loader(wrap(Images()), 24), max_epochs=2, ckpt_path=checkpoint)
    assert "taken again" not in caplog.text
    fit(ExplanationMonitor(), val=loader(wrap(Images(seed=9)), 24), max_epochs=3, ckpt_path=checkpoint)
    assert caplog.text.count("taken again") == 1


class Growing(Classifier):
    @property
    def side(self):
        return 8 if self.current_epoch < 2 else 16


class GrowingLoader(Growing):
    def val_dataloader(self):
        return loader(Images(shape=(3, self.side, self.side)))


class GrowingStream(Growing):
    def val_dataloader(self):
        return loader(Stream(Images(shape=(3, self.side, self.side))))


class GrowingStep(Growing):
    def val_dataloader(self):
        return loader()

    def loss(self, batch):
        return super().loss((F.interpolate(batch[0], self.side), batch[1]))


@pytest.mark.parametrize("model", [GrowingLoader, GrowingStream, GrowingStep])
def test_progressive_resizing(model, caplog):
    monitor = ExplanationMonitor()
    runs = Runs(monitor)
    trainer(monitor, runs, max_epochs=4, reload_dataloaders_every_n_epochs=1, num_sanity_val_steps=0).fit(
        model(), loader()
    )
    assert [maps["gradcam"].values.shape[-1] for maps in runs.maps[1:]] == [4, 4, 8, 8]
    assert ["xai/shap/drift" in run for run in runs.scalars[1:]] == [True, False, True]
    assert caplog.text.count("taken again at epoch 2") == caplog.text.count("taken again") == 1
    assert_close(runs.maps[-1]["shap"].index, runs.maps[1]["shap"].index)
