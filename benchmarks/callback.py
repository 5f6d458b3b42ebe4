"""The whole callback beside one made from Captum: ResNet-18, 16 photos at 224 px, 8 baselines, 16 SHAP samples"""

import logging
import tempfile
import warnings

from lightning.pytorch.loggers import TensorBoardLogger
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.captum_callback import CaptumCallback
from benchmarks.measuring import medians, peak_megabytes, print_table
from benchmarks.subjects import labelled_photos, resnet18
from probelight import ExplanationMonitor, Probe
from probelight.methods import GradientSHAP
from tests.support.training import Classifier, trainer

CONTENDERS = ["no callback", "probelight", "Captum, in batches of 8", "Captum, in one batch"]
# The samples at which each reaches an error of 0.2 in `shap_error`, rounded against us.
EQUAL_ERROR = {"probelight": 88, "Captum, in batches of 8": 592}


def validation(device, contender, samples=16, size=224):
    """One validation of one small batch, so that nearly all of its time is the callback's. Returns the callbacks."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    model = resnet18(device)
    images, labels = (tensor.cpu() for tensor in labelled_photos(model, 24, size, device))
    callbacks = []
    if contender == "probelight":
        callbacks = [
            ExplanationMonitor(["gradcam", "saliency", GradientSHAP(samples)], Probe(indices=range(16)), background=8)
        ]
    elif contender.startswith("Captum"):
        at_once = None if "one batch" in contender else 8 if device.type == "cpu" else 256
        callbacks = [CaptumCallback(images[:16], labels[:16], images[16:], samples, at_once)]

    def validate():
        with tempfile.TemporaryDirectory() as folder:
            running = trainer(
                *callbacks, logger=TensorBoardLogger(folder), accelerator=device.type, devices=1, limit_val_batches=1
            )
            running.validate(Classifier(model), DataLoader(TensorDataset(images, labels), 1), verbose=False)
        return callbacks

    return validate


def main(device):
    contenders = {name: validation(device, name) for name in CONTENDERS}
    (ours,), (theirs,) = contenders["probelight"](), contenders["Captum, in batches of 8"]()
    assert_close(ours.latest["gradcam"].values, theirs.values["gradcam"].cpu(), atol=1e-3, rtol=1e-2)
    seconds = medians(contenders, repeats=3, warm_up=False)
    memory = {name: peak_megabytes(validation, device, name) for name in CONTENDERS}
    extra = {
        name: (seconds[name] - seconds["no callback"], memory[name] - memory["no callback"]) for name in CONTENDERS[1:]
    }
    own = extra["probelight"]
    print_table(
        ["Callback", "Seconds", "Ratio", "Extra peak memory, MB", "Ratio"],
        [[name, time, time / own[0], round(peak), peak / own[1]] for name, (time, peak) in extra.items()],
    )
    more = peak_megabytes(validation, device, "probelight", 160) - memory["no callback"]
    print(f"\nprobelight's extra peak memory at 160 samples: {more:.0f} MB\n")
    equal = {name: validation(device, name, samples, 128) for name, samples in EQUAL_ERROR.items()}
    seconds = medians(equal, repeats=1, warm_up=False)
    print_table(
        ["At equal SHAP error, 128 px", "Samples", "Seconds", "Ratio"],
        [[name, EQUAL_ERROR[name], time, time / seconds["probelight"]] for name, time in seconds.items()],
    )
