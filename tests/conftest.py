import os
import sys

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_CONSOLE="off")

import pytest
import torch
from hypothesis import settings

from probelight.output.pictures import lettering

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    """Trainers write into the working folder, and some set flags for the whole process."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def written(monkeypatch):
    """Every text that is drawn."""
    texts, write = [], lettering.write

    def spy(image, at, text, *args, **kwargs):
        texts.append(text)
        write(image, at, text, *args, **kwargs)

    monkeypatch.setattr(lettering, "write", spy)
    return texts
