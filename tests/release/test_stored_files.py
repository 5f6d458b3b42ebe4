"""What a release stored opens whole, and its training resumes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from probelight import load_history
from probelight.output.report.cli import main
from tests.release.training import train


@pytest.fixture(params=["db4cc58"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / request.param, tmp_path / "stored")


def test_the_history_opens_whole(stored):
    history, latest = load_history(stored / "history"), torch.load(stored / "latest.pt")
    assert [(entry.stage, entry.epoch, entry.step) for entry in history] == [("before", 0, 0), ("fit", 0, 1)]
    assert history[1].metrics == json.loads((stored / "history/000001.json").read_text())["metrics"]
    assert list(history[0].attributions) == list(history[1].attributions) == list(latest)
    for key, fields in latest.items():
        found = history[1].attributions[key]
        assert found.layer == fields.pop("layer")
        assert_close({name: getattr(found, name) for name in fields}, fields, atol=0, rtol=0)
    ((text, png),) = history.findings
    assert text.startswith("Epoch 0: predictions depend on the region at rows")
    assert png.startswith(b"\x89PNG")


def test_its_report_has_the_names_and_the_finding(stored):
    main(["report", str(stored / "history")])
    page = Path("report.html").read_text()
    assert all(words in page for words in ("stamped", "predictions depend on", "xai/fixed/shap/deletion"))


def test_the_checkpoint_resumes(stored, caplog):
    before = {file: file.read_bytes() for file in stored.glob("history/0*")}
    saved = torch.load(stored / "last.ckpt")["callbacks"]
    callbacks = train(stored, max_epochs=2, ckpt_path=stored / "last.ckpt").callbacks[:3]

    assert [callback.state_key for callback in callbacks] == list(saved)
    assert [callback.state_dict()["validations"] for callback in callbacks] == [2, 2, 2]
    (finding,), (fields,) = callbacks[1].findings, saved["ShortcutDetector[xai]"]["findings"]
    assert {name: getattr(finding, name) for name in fields} == fields
    assert "taken again" not in caplog.text

    history = load_history(stored / "history")
    assert [entry.step for entry in history] == [0, 1, 2, 3]
    assert {file: file.read_bytes() for file in before} == before
    assert len(history.findings) == 1
    for key, found in history[1].attributions.items():  # the weights have not moved, and the model is linear
        assert_close(history[3].attributions[key].index, found.index)
        assert_close(history[3].attributions[key].heatmap, found.heatmap)
