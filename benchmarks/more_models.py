"""Language models, several inputs, sound and sliding windows at a real size. The last needs MONAI"""

import tempfile
from functools import partial

import timm
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, StackDataset

from benchmarks.measuring import peak_megabytes, print_table, timed
from probelight import ExplanationMonitor
from tests.support.training import Model, module_with, trainer

SAMPLES = 2


def language_model():
    net, ids = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), torch.randint(50000, (64, 128))
    return net, lambda m, batch: m.net(**batch).loss, {"input_ids": ids, "labels": ids}


def several_inputs():
    parts = {"cnn": timm.create_model("resnet18", num_classes=2), "dense": nn.Linear(30, 2)}
    net = Model(lambda m, x: m.cnn(x["image"]) + m.dense(x["meta"]), **parts)
    data = {"image": torch.randn(8, 3, 224, 224), "meta": torch.randn(8, 30), "y": torch.arange(8) % 2}
    return net, lambda m, batch: F.cross_entropy(m.net(batch), batch["y"]), data


def sound():
    def run(m, waves):
        spectra = torch.stft(waves, 400, 160, window=torch.hann_window(400, device=waves.device), return_complex=True)
        return m.cnn(spectra.abs().log1p()[:, None])

    net = Model(run, cnn=timm.create_model("resnet18", in_chans=1, num_classes=2))
    data = {"wave": torch.randn(8, 32000), "y": torch.arange(8) % 2}
    return net, lambda m, batch: F.cross_entropy(m.net(batch["wave"]), batch["y"]), data


def sliding_windows():
    import monai

    net = monai.networks.nets.UNet(3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)
    dice, labels = monai.losses.DiceLoss(to_onehot_y=True, softmax=True), torch.zeros(2, 1, 256, 256, 96)
    labels[:, :, 40:90, 150:200, 30:60] = 1

    def step(m, batch):
        return dice(monai.inferers.sliding_window_inference(batch["image"], (96,) * 3, 1, m.net), batch["label"])

    return net, step, {"image": torch.randn_like(labels), "label": labels}


SUBJECTS = {
    "DistilGPT-2, 128 tokens": (language_model, SAMPLES),
    "The same, 16 samples": (language_model, 16),
    "ResNet-18 at 224 px and a table": (several_inputs, SAMPLES),
    "ResNet-18 on the spectrogram of 2 s": (sound, SAMPLES),
    "U-Net, 16 windows of 256 x 256 x 96": (sliding_windows, 1),
}


def validation(device, subject, samples):
    """Saliency alone, and one batch of one sample, so that the time is that of a gradient and all our fixed work."""
    net, step, data = subject()
    callbacks = [ExplanationMonitor("saliency", samples, faithfulness=False, on_error="raise")] if samples else []
    options = {"accelerator": device.type, "devices": 1, "limit_val_batches": 1, "default_root_dir": tempfile.mkdtemp()}
    loader = DataLoader(StackDataset(**data), 1)
    return partial(trainer(*callbacks, **options).validate, module_with(step, net=net), loader, verbose=False)


def main(device):
    rows = []
    for name, (subject, samples) in SUBJECTS.items():
        seconds = [timed(validation(device, subject, count))[1] for count in (0, samples)]
        rows.append([name, samples, *seconds, f"{peak_megabytes(validation, device, subject, samples):.0f}"])
    print_table(["Model", "Samples", "One validation step, s", "With saliency, s", "Peak MB"], rows)
