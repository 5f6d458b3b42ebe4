"""Each example runs, at a small size."""

import subprocess
import sys
from pathlib import Path

import pytest
from torchvision.utils import save_image

from tests.support.logs import read_tensorboard, read_wandb
from tests.support.photos import photo_crops

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *arguments, warns=False):
    done = subprocess.run([sys.executable, EXAMPLES / name, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("ProbelightWarning" in done.stderr) == warns
    return done.stdout


def test_in_the_demo_the_maps_settle_on_the_digit():
    lines = run_example("demo.py", "--epochs", 2, "--samples", 3000).strip().splitlines()
    gradcam = [int(line.split()[-3].rstrip("%")) for line in lines if line.startswith(("before", "epoch"))]
    assert gradcam[-1] > 2 * gradcam[0]
    assert lines[-1].endswith("tensorboard --logdir runs")


@pytest.mark.slow
def test_fine_tuning_a_pretrained_resnet_with_both_loggers(tmp_path):
    for number, (crop, photo) in enumerate(zip(*photo_crops(130, 64), strict=True)):
        (tmp_path / f"photos/{photo}").mkdir(parents=True, exist_ok=True)
        save_image(crop, tmp_path / f"photos/{photo}/{number}.jpg")
    run_example("finetune_resnet.py", "photos", "--epochs", 1, "--size", 64, "--wandb")
    drift = read_tensorboard(tmp_path / "runs/resnet/version_0").Scalars("xai/gradcam/drift")[0].value
    assert 0 < drift < 1
    assert [row["xai/gradcam/drift"] for row in read_wandb("runs") if "xai/gradcam/drift" in row] == [drift]


def test_the_shortcut_story():
    story = run_example("shortcut_story.py", "--epochs", 2, warns=True)
    assert "Validation accuracy: 100%" in story
    assert "predictions depend on the region at rows 0-" in story
    assert int(story.split()[-1].rstrip("%")) < 40
