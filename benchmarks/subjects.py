"""The models and inputs that are measured."""

import timm
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

from benchmarks.shortcuts.images import network
from examples.digits_on_photos import DigitsOnPhotos
from tests.support.photos import normalised, photo_crops


def resnet18(device):
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(device)


class Block(BasicBlock):
    """With a ReLU for each use, which Captum's DeepLIFT needs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.relu, self.last_relu = nn.ReLU(), nn.ReLU()

    def forward(self, x):
        branch = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.last_relu(branch + (x if self.downsample is None else self.downsample(x)))


def torchvision_resnet18(device, block=BasicBlock):
    """The same weights, in the class that Zennit knows."""
    model = ResNet(block, [2, 2, 2, 2]).eval().to(device)
    model.load_state_dict(resnet18(device).state_dict())
    return model


def resnet18_for_captum(device):
    model = frozen(torchvision_resnet18(device, Block))
    model.relu.inplace = False
    return model


def labelled_photos(model, count, size, device):
    """Crops of real photos, with the model's own predictions as their labels."""
    images = normalised(photo_crops(count, size)[0]).to(device)
    with torch.no_grad():
        return images, torch.cat([model(part).argmax(1) for part in images.split(8)])


def frozen(model):
    """Peers then compute no weight gradients either."""
    return model.requires_grad_(False)


def bare_passes(model, inputs, forwards=0, gradients=0, score=lambda output: output[:, 0]):
    """This many passes for each sample and nothing else, in the chunks that are fastest here."""
    chunk = 8 if inputs.device.type == "cpu" and inputs[0].numel() > 10_000 else 256

    def work():
        for count, with_gradient in ((forwards, False), (gradients, True)):
            for rows in (torch.arange(count * len(inputs)) % len(inputs)).split(chunk) if count else ():
                with torch.set_grad_enabled(with_gradient):
                    part = inputs[rows].requires_grad_(with_gradient)
                    total = score(model(part)).sum()
                    if with_gradient:
                        torch.autograd.grad(total, part)

    return work


def digit_reader(device, count):
    """A small CNN, trained for a few seconds, with some of its images and labels."""
    torch.manual_seed(0)
    data, model = DigitsOnPhotos(3000, train=True), network("pool", 3, 48, 10).to(device)
    images, labels, optimizer = (
        data.images.to(device),
        data.targets.to(device),
        torch.optim.Adam(model.parameters(), 3e-3),
    )
    for rows in torch.cat([torch.randperm(3000) for _ in range(4)]).split(32):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return frozen(model.eval()), images[:count], labels[:count]
