"""The package as a stranger gets it: installed into a clean environment outside the checkout."""

import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from torch import nn

from probelight import ProbelightError, RepresentationMonitor, explain
from probelight.methods import Occlusion
from probelight.metrics import GrabCut
from tests.support.training import Classifier, Images, fit, loader, small_cnn

ROOT = Path(__file__).parent.parent

SCRIPT = """
import torch
from {package} import LightningModule, Trainer as AnyTrainer

class Net(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(144, 2))
    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    validation_step = training_step
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

Trainer = lambda **options: AnyTrainer(max_epochs=1, accelerator="cpu", **options)
model = Net()
train_loader = val_loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), n % 2) for n in range(32)], 8)
{snippet}
print(sorted(trainer.callback_metrics))
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "ProbelightWarning" not in done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_wheel_and_a_git_url_install_and_run(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert {"py.typed", "LICENSE", "report.html"} <= {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    venv.create(tmp_path / "clean", with_pip=True)
    python, snippet = (
        tmp_path / "clean/bin/python",
        re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1],
    )
    for package, requirements in (("pytorch_lightning", [wheel]), ("lightning", [f"git+{ROOT.as_uri()}", "lightning"])):
        run(python, "-m", "pip", "install", *requirements)
        assert "xai/gradcam/empty_fraction" in run(python, "-c", SCRIPT.format(package=package, snippet=snippet))
        assert "report" in run(python.with_name("probelight"), "--help")
        run(python, "-m", "pip", "uninstall", "--yes", "probelight")


def test_importing_loads_nothing_heavy_beyond_lightning():
    code = "import sys, lightning, pytorch_lightning; before = set(sys.modules); from probelight import *"
    added = run(sys.executable, "-c", f"{code}; print(*{{name.split('.')[0] for name in set(sys.modules) - before}})")
    assert not {"matplotlib", "sklearn", "skimage", "cv2", "wandb", "captum", "tensorboard"} & set(added.split())


@pytest.mark.parametrize(
    ("module", "use", "command"),
    [
        ("cv2", GrabCut, "opencv-python-headless"),
        (
            "skimage.segmentation",
            lambda: explain(small_cnn(), Images()[:1][0], Occlusion("superpixels")),
            "scikit-image",
        ),
        (
            "sklearn.tree",
            lambda: fit(
                RepresentationMonitor(views=["proxy_tree"]),
                model=Classifier(nn.Linear(5, 4)),
                val=loader(Images(64, [5])),
            ),
            "scikit-learn",
        ),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(module, use, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ProbelightError, match=f"`pip install {command}`"):
        use()


def test_explain_and_the_history_import_no_lightning():
    code = "import sys, torch; from probelight import explain, load_history"
    code += "; explain(torch.nn.Linear(3, 2), torch.ones(2, 3)); print(*sys.modules)"
    assert [name for name in run(sys.executable, "-c", code).split() if "lightning" in name] == []
