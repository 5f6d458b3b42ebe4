"""Each example runs, at a small size."""

import re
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


def save_photos(folder, count):
    for number, (crop, photo) in enumerate(zip(*photo_crops(count, 64), strict=True)):
        (folder / f"photos/{photo}").mkdir(parents=True, exist_ok=True)
        save_image(crop, folder / f"photos/{photo}/{number}.jpg")


def pictures():
    return set(read_tensorboard("lightning_logs/version_0").Tags()["images"])


def test_in_the_demo_the_maps_settle_on_the_digit():
    lines = run_example("demo.py", "--epochs", 2, "--samples", 3000).strip().splitlines()
    gradcam = [int(line.split()[-3].rstrip("%")) for line in lines if line.startswith(("before", "epoch"))]
    assert gradcam[-1] > 2 * gradcam[0]
    assert lines[-1].endswith("tensorboard --logdir runs")


@pytest.mark.slow
def test_fine_tuning_a_pretrained_resnet_with_both_loggers(tmp_path):
    save_photos(tmp_path, 130)
    run_example("finetune_resnet.py", "photos", "--epochs", 1, "--size", 64, "--wandb")
    drift = read_tensorboard(tmp_path / "runs/resnet/version_0").Scalars("xai/gradcam/drift")[0].value
    assert 0 < drift < 1
    assert [row["xai/gradcam/drift"] for row in read_wandb("runs") if "xai/gradcam/drift" in row] == [drift]


@pytest.mark.slow
def test_the_shortcut_story(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside another test, two threads mostly wait for each other
    story = run_example("shortcut_story.py", warns=True)
    assert "Cue: patch. Class: 7." in story
    assert Path("runs/evidence.png").exists()
    cheating, cured = (
        tuple(map(int, found)) for found in re.findall(r"and (\d+)% with the logo.*Findings: (\d+)", story)
    )
    assert cheating[0] + 15 < cured[0] > 85
    assert (cheating[1], cured[1]) == (1, 0)


@pytest.mark.slow
def test_a_vit_with_attention(tmp_path):
    save_photos(tmp_path, 12)
    run_example("vit_attention.py", "photos", "--epochs", 1)
    assert {"xai/attention_relevance/heatmaps", "xai/gradcam/timeline"} <= pictures()


@pytest.mark.slow
def test_text(tmp_path):
    for number, word in enumerate(["good", "dull", "fine", "poor", "great", "awful"] * 2):
        (tmp_path / f"texts/{number % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"texts/{number % 2}/{number}.txt").write_text(f"a {'very ' * number}{word} film")
    run_example("text.py", "texts", "--epochs", 1)
    assert "xai/shap/heatmaps" in pictures()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("table.py", "xai/kernel_shap/importance"),
        ("segmentation.py", "xai/gradcam/heatmaps"),
        ("ddp.py", "xai/overview"),
    ],
)
def test_examples_that_bring_their_data(name, key, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    run_example(name, "--epochs", 1)
    assert key in pictures()


@pytest.mark.slow
def test_weights_and_biases():
    run_example("weights_and_biases.py", "--epochs", 1)
    assert [row["xai/worst/samples.nrows"] for row in read_wandb(".") if "xai/seconds" in row] == [8, 8]
