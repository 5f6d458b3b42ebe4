"""A training deletes only what is its own."""

from pathlib import Path

from lightning.pytorch.loggers import CSVLogger

from probelight import ExplanationMonitor
from probelight.output import bounded_files
from probelight.output.bounded_files import BoundedFiles
from probelight.output.folders import Folder
from tests.output.test_lost_data import monitor, steps
from tests.support.training import Classifier, Images, fit, loader, validate


def train(callback, **options):
    return fit(callback, train=loader(Images(4)), val=loader(Images(4)), max_epochs=9, **options)


def test_pictures_are_bounded_and_keep_the_first_and_the_latest(monkeypatch):
    monkeypatch.setattr(bounded_files, "MOST_FILES", 4)
    callback = ExplanationMonitor(["saliency"], 2)
    train(callback, logger=CSVLogger("logs", "", ""))
    expected = [f"epoch={step:03d}-step={step:06d}.png" for step in (0, 3, 7, 8)]
    assert Folder("logs/xai/overview").names() == expected
    for _ in range(2):
        validate(callback, val=loader(Images(4)), logger=CSVLogger("logs", "", ""))
    assert set(expected) < set(Folder("logs/xai/overview").names())


def test_the_bound_spares_the_pictures_of_an_earlier_training(monkeypatch):
    monkeypatch.setattr(bounded_files, "MOST_FILES", 4)
    callback = ExplanationMonitor(["saliency"], 2)
    train(callback)
    before = {file: file.read_bytes() for file in Path("xai").rglob("*.*")}
    train(callback)
    assert {file: file.read_bytes() for file in before} == before
    assert len(Folder("xai/overview").names()) == 8


def test_the_stated_bound_holds_and_spares_a_replaced_file():
    files, folder = BoundedFiles(), Folder("pictures")
    for number in range(300):
        files.add(folder, "series", f"{number:03d}", ".png", b"ours")
        if number == 1:
            folder.write("001.png", b"the user's")
        names = folder.names()
        assert len(set(names) - {"001.png"}) <= 50
        assert (names[0], names[-1]) == ("000.png", f"{number:03d}.png")
    assert folder.read("001.png") == b"the user's"


def test_a_second_resume_still_spares_the_other_training(written):
    fit(monitor(keep=3)).save_checkpoint("shared.ckpt")
    fit(monitor(keep=3), max_epochs=2, ckpt_path="shared.ckpt")
    fit(monitor(keep=3), max_epochs=3, ckpt_path="shared.ckpt").save_checkpoint("own.ckpt")
    fit(monitor(keep=3), max_epochs=4, ckpt_path="own.ckpt")
    assert steps() == [0, 4, 7, 12, 15]
    last = written[len(written) - written[::-1].index("start") - 1 :]
    assert last[:5] == ["start", "1", "2", "resume", "3"]


def test_keep_holds_when_a_training_validates_its_earlier_checkpoint():
    fit(monitor(keep=3)).save_checkpoint("best.ckpt")
    resumed = fit(monitor(keep=3), max_epochs=4, ckpt_path="best.ckpt")
    resumed.validate(Classifier(), loader(), ckpt_path="best.ckpt", verbose=False)
    assert len(steps()) == 3
