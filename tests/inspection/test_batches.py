"""Batches in every form, and steps that do more than call `forward`."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import default_collate
from torchmetrics import Accuracy
from torchvision.transforms import v2
from transformers import BatchFeature

from probelight import ExplanationMonitor, Probe, ProbelightWarning, explain
from tests.support.training import Images, gradient, loader, module_with, small_cnn, validate

Pair = namedtuple("Pair", ["y", "x"])


@dataclass
class Record:
    paths: list
    picture: torch.Tensor
    target: torch.Tensor


class Holder:
    def __init__(self, picture, label):
        self.picture, self.label = picture, label


def batches(form):
    return loader(collate_fn=lambda samples: form(*default_collate(samples)))


def paths(images):
    return [f"{row}.png" for row in range(len(images))]


FORMS = {
    "label first": (lambda x, y: [y, x], lambda batch: batch[1]),
    "mapping": (lambda x, y: {"id": y * 0 + 1, "path": paths(x), "image": x, "label": y}, lambda batch: batch["image"]),
    "nested": (lambda x, y: {"data": {"image": x}, "meta": {"class_id": y}}, lambda batch: batch["data"].pop("image")),
    "named tuple": (lambda x, y: Pair(y, x), lambda batch: batch.x),
    "dataclass": (lambda x, y: Record(paths(x), x, y), lambda batch: batch.picture),
    "own class": (Holder, lambda batch: batch.picture),
    "encoding": (lambda x, y: BatchFeature({"pixel_values": x, "labels": y}), lambda batch: batch.pixel_values),
    "ids and paths": (lambda x, y: (x, torch.arange(len(x)) + 100, y, paths(x)), lambda batch: batch[0]),
    "soft labels": (lambda x, y: (x, F.one_hot(y, 4) * 0.8 + 0.05), lambda batch: batch[0]),
    "column of labels": (lambda x, y: (x, y[:, None].float()), lambda batch: batch[0]),
}


@pytest.mark.parametrize("size", [2, 3, 16])
@pytest.mark.parametrize("name", FORMS)
def test_forms_of_batch(name, size):
    form, unpack = FORMS[name]
    module = module_with(lambda self, batch: self.net(unpack(batch)))
    found = validate(ExplanationMonitor(probe=size), module, batches(form))["saliency"]
    images, labels = Images()[found.index]
    assert_close(found.label, labels)
    assert_close(found.values, gradient(module.net.eval(), images, labels))


def test_no_labels():
    module = module_with(lambda self, batch: self.net(batch))
    found = validate(ExplanationMonitor(), module, batches(lambda x, y: x))["saliency"]
    assert found.label is None
    assert_close(found.target, module.net.eval()(Images().images[found.index]).argmax(1))


def test_two_fields_that_could_be_labels_are_named():
    module, val = module_with(lambda self, batch: self.net(batch[0])), batches(lambda x, y: (x, y, 3 - y))
    with pytest.warns(ProbelightWarning, match="fields 1 and 2 could be the labels.*`label=`"):
        validate(ExplanationMonitor(), module, val)
    found = validate(ExplanationMonitor(label=2), module, val)["saliency"]
    assert_close(found.label, 3 - Images().answers[found.index])


class WithMetadata(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn, self.linear = small_cnn(), nn.Linear(2, 4)

    def forward(self, metadata, image, temperature=1.0):
        return self.cnn(image) * self.linear(metadata) / temperature


@pytest.mark.parametrize("wanted", [None, "metadata", "extra", 0])
def test_several_inputs_are_all_passed_and_one_is_explained(wanted):
    net = WithMetadata().eval()
    module = module_with(lambda self, batch: self.net(batch["extra"], image=batch["x"], temperature=2), net=net)
    val = batches(lambda x, y: {"x": x, "extra": x[:, 0, 0, :2], "y": y})
    found = validate(ExplanationMonitor(input=wanted), module, val)["saliency"]
    images, labels = Images()[found.index]
    if wanted is None:
        assert_close(found.values, gradient(lambda x: net(images[:, 0, 0, :2], x, 2), images, labels))
    else:
        assert_close(found.values, gradient(lambda x: net(x, images, 2), images[:, 0, 0, :2], labels))


def test_explain_takes_positional_keyword_and_mapping_inputs():
    class TakesMapping(nn.Module):
        def forward(self, batch):
            return net(batch["metadata"], batch["image"])

    net, metadata, images = WithMetadata().eval(), torch.randn(2, 2), torch.randn(2, 3, 8, 8)
    named = {"image": images, "metadata": metadata}
    for model, inputs in ((net, (metadata, images)), (net, named), (TakesMapping(), named)):
        found = explain(model, inputs, "saliency", target=1)["saliency"]
        assert_close(found.values, gradient(lambda x: net(metadata, x), images, 1))


@pytest.mark.parametrize("scale", [lambda x: x.float() / 255, v2.ToDtype(torch.float32, scale=True)])
def test_uint8_images_that_the_model_scales(scale):
    class Scaling(nn.Module):
        def forward(self, images):
            return net(scale(images))

    net, images = small_cnn().eval(), torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    maps = explain(Scaling(), images, ["saliency", "shap"], target=1)
    assert_close(maps["saliency"].values * 255, gradient(net, images / 255, 1))
    assert_close(maps["shap"].values, explain(net, images / 255, "shap", target=1)["shap"].values)


def test_lists_of_images_of_different_sizes():
    def ragged(samples):
        return [image[:, : 6 + 2 * int(label)] for image, label in samples], torch.stack([y for _, y in samples])

    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.cnn = small_cnn()

        def forward(self, images):
            return torch.cat([self.cnn(image[None]) for image in images])

    module = module_with(lambda self, batch: self.net(batch[0]), net=Listed())
    found = validate(ExplanationMonitor(probe=4), module, loader(collate_fn=ragged))["saliency"]
    assert found.mask.sum((1, 2)).tolist() == [60, 80, 100, 120]
    for row, image in enumerate(ragged([Images()[index] for index in found.index])[0]):
        assert_close(found.values[row, :, : image.shape[1]], gradient(module.net.cnn.eval(), image[None], row)[0])


def test_the_model_is_explained_on_what_the_step_gives_it():
    def step(self, batch):
        accuracy = self.accuracy(self.net.forward(self.normalise(batch[0] / 255)), batch[1])
        outside.append(accuracy)

    outside, normalise = [], v2.Normalize([0.5] * 3, [0.2] * 3)
    module = module_with(step, net=small_cnn(), normalise=normalise, accuracy=Accuracy("multiclass", num_classes=4))
    found = validate(ExplanationMonitor(), module, batches(lambda x, y: ((x * 255).byte(), y)))["saliency"]
    images, labels = Images()[found.index]
    assert_close(found.values, gradient(module.net.eval(), normalise((images * 255).byte() / 255), labels))
    assert len(outside) == 6  # the rest of the step ran for validation's own batches alone


@pytest.mark.parametrize("unused", [{}, {"auxiliary": nn.Linear(2, 2)}], ids=["all used", "unused part"])
def test_a_step_that_chains_a_frozen_backbone_and_a_head(unused):
    def step(self, batch):
        with torch.no_grad():
            features = self.backbone(batch[0] - 0.5)
        outside.append(F.cross_entropy(self.head(features.mean((2, 3)).detach()), batch[1]))

    outside, module = [], module_with(step, backbone=small_cnn()[:5], head=nn.Linear(8, 4), **unused).eval()
    maps = validate(ExplanationMonitor(), module)
    expected = gradient(lambda x: module.head(module.backbone(x - 0.5).mean((2, 3))), *Images()[maps["saliency"].index])
    assert_close(maps["saliency"].values, expected)
    assert maps["gradcam"].layer == "backbone"
    assert len(outside) == 6


def test_a_forward_that_returns_features_is_followed_to_the_head():
    module = module_with(lambda self, batch: self.head(self(batch[0])), body=small_cnn()[:7], head=nn.Linear(8, 4))
    type(module).forward = lambda self, images: self.body(images)
    found = validate(ExplanationMonitor(), module)["saliency"]
    assert_close(found.values, gradient(nn.Sequential(module.body, module.head).eval(), *Images()[found.index]))


def test_images_that_the_step_flattens_are_still_images():
    module = module_with(lambda self, batch: self.net(batch[0].flatten(1)), net=nn.Linear(360, 4))
    found = validate(ExplanationMonitor(), module)["saliency"]
    assert_close(found.values, module.net.weight.detach()[found.label].view(16, 3, 12, 10))


def test_a_step_with_two_models_says_which_is_explained():
    module = module_with(lambda self, batch: (self.a(batch[0]), self.b(batch[0])), a=small_cnn(), b=small_cnn()).eval()
    with pytest.warns(ProbelightWarning, match="several outputs, with `a`, `b`.*`forward=`"):
        found = validate(ExplanationMonitor(), module)["saliency"]
    assert_close(found.values, gradient(module.a, *Images()[found.index]))
    found = validate(ExplanationMonitor(forward=lambda module, batch: module.b(batch[0])), module)["saliency"]
    assert_close(found.values, gradient(module.b, *Images()[found.index]))


def test_a_probe_that_the_step_cannot_take_is_not_explained_in_silence():
    module, (images, labels) = module_with(lambda self, batch: self.net(batch["x"])), Images()[:2]
    with pytest.warns(ProbelightWarning, match="failed on the probe.*`forward=`"):
        validate(ExplanationMonitor(probe=Probe(batch=(images, labels))), module, batches(lambda x, y: {"x": x}))


@pytest.mark.parametrize(
    "tail",
    [
        lambda self, h: F.linear(F.normalize(h.mean((2, 3))), self.metric_fc.weight) * 10,
        lambda self, h: self.metric_fc(h.amax((2, 3))),
        lambda self, h: h.mean((2, 3))[:, :4],
    ],
    ids=["cosine head", "head named like a metric", "pooling"],
)
def test_what_the_step_computes_between_model_and_loss_is_explained(tail):
    def step(self, batch):
        F.cross_entropy(tail(self, self.body(batch[0])), batch[1])

    module = module_with(step, body=small_cnn()[:5], metric_fc=nn.Linear(8, 4)).eval()
    found = validate(ExplanationMonitor(), module)["saliency"]
    assert_close(found.values, gradient(lambda x: tail(module, module.body(x)), *Images()[found.index]))


def test_the_loss_shows_which_model_and_which_labels():
    def step(self, batch):
        self.teacher(batch[1])
        F.cross_entropy(self.student(batch[1]), batch[2])

    module = module_with(step, teacher=small_cnn(), student=small_cnn()).eval()
    found = validate(ExplanationMonitor(), module, batches(lambda x, y: (y // 2, x, y)))["saliency"]
    assert_close(found.values, gradient(module.student, *Images()[found.index]))


def test_labels_that_the_step_changes():
    module = module_with(lambda self, batch: F.cross_entropy(self.net(batch[0]), (batch[1] == 0).long()))
    found = validate(ExplanationMonitor(), module)["saliency"]
    assert_close(found.label, (Images().answers[found.index] == 0).long())


def test_labels_that_are_passed_to_the_model():
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_cnn()

        def forward(self, images, labels):
            return F.cross_entropy(logits := self.net(images), labels), logits

    found = validate(ExplanationMonitor(), module_with(lambda self, batch: self.net(*batch), net=WithLoss()))[
        "saliency"
    ]
    assert_close(found.label, Images().answers[found.index])


def test_a_state_that_the_step_makes_for_the_batch():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(10, 4, batch_first=True)

        def forward(self, series, state):
            return self.rnn(series, state)[1][0]

    module = module_with(lambda self, batch: self.net(batch[0], torch.ones(1, len(batch[0]), 4)), net=Recurrent())
    found = validate(ExplanationMonitor(), module, batches(lambda x, y: (x[:, 0], y)))["saliency"]
    images, labels = Images()[found.index]
    assert_close(found.values, gradient(lambda x: module.net(x, torch.ones(1, 16, 4)), images[:, 0], labels))


def test_a_collate_function_that_sorts_gives_no_false_index():
    val = loader(collate_fn=lambda samples: default_collate(sorted(samples, key=lambda sample: sample[0].sum())))
    assert validate(ExplanationMonitor(), val=val)["saliency"].index is None


def test_a_loader_of_single_images_of_several_sizes():
    data = [(image[:, : 8 + 4 * (row % 3 == 0)], label) for row, (image, label) in enumerate(Images())]
    module = module_with(lambda self, batch: self.net(batch[0])).eval()
    found = validate(ExplanationMonitor(), module, loader(data, 1))["saliency"]
    assert (len(found.index), set(found.mask.sum((1, 2)).tolist())) == (16, {80, 120})
    for values, index in zip(found.values, found.index, strict=True):
        (expected,) = gradient(module.net, *default_collate([data[index]]))
        assert_close(values[:, : expected.shape[1]], expected)
