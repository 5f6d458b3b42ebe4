"""Which number is explained."""

import math

import numpy as np
import pytest
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from transformers.modeling_outputs import ImageClassifierOutput

from probelight import ExplanationMonitor, Probe, ProbelightError, ProbelightWarning, explain
from tests.support.photos import normalised, photo_crops
from tests.support.training import Model, gradient, loader, module_with, small_cnn, validate

IMAGES = torch.randn(4, 3, 8, 12, generator=torch.Generator().manual_seed(0))


class Ending(nn.Module):
    """`end` gets the logits and the features that they come from."""

    def __init__(self, end=lambda logits, features: logits, outputs=4):
        super().__init__()
        self.net, self.end = small_cnn(outputs=outputs).eval(), end

    def forward(self, images):
        features = self.net[:8](images)
        return self.end(self.net[8](features), features)


def with_labels(model, labels, images=IMAGES, **options):
    module = module_with(lambda self, batch: self.net(batch[0]), net=model)
    return validate(
        ExplanationMonitor(probe=Probe(batch=(images, labels)), **options),
        module,
        loader(list(zip(images, labels, strict=True))),
    )


ENDINGS = {
    "softmax": lambda z, h: z.softmax(-1),
    "log softmax": lambda z, h: nn.LogSoftmax(1)(z),
    "log of softmax": lambda z, h: torch.log(F.softmax(z, dim=1) + 1e-9),
    "two softmaxes": lambda z, h: z.softmax(1).log_softmax(1),
    "sigmoid in place": lambda z, h: z.sigmoid_(),
    "unpooled": lambda z, h: z[..., None, None],
    "features first": lambda z, h: (h, z),
    "loss first": lambda z, h: (z.sum(), z, None),
    "with probabilities": lambda z, h: [z.softmax(1), z, z.argmax(1)],
    "loss in NumPy": lambda z, h: (torch.tensor(torch.no_grad()(lambda: (z * 2).numpy().sum())()), z),
    "note in NumPy": lambda z, h: {"largest": np.asarray(h).max(), "logits": z},
    "mapping": lambda z, h: {"embedding": F.normalize(h), "logits": z},
    "model output": lambda z, h: ImageClassifierOutput(logits=z, hidden_states=(h,)),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_logit_is_explained(name):
    model = Ending(ENDINGS[name])
    found = explain(model, IMAGES, target=[0, 1, 2, 3], chunk_size=3)["saliency"]
    assert_close(found.values, gradient(model.net, IMAGES, [0, 1, 2, 3]))
    assert_close(found.prediction, model.net(IMAGES).argmax(1))


def test_unrelated_outputs_are_named():
    model = Ending(lambda z, h: (z, h[:, :4] * 2))
    with pytest.warns(ProbelightWarning, match=r"several outputs \(0, 1\).*`output=`"):
        explain(model, IMAGES)
    found = explain(model, IMAGES, output=1, target=2)["saliency"]
    assert_close(found.values, gradient(lambda x: model(x)[1], IMAGES, 2))


def test_probabilities_from_no_single_softmax_are_pointed_out():
    with pytest.warns(ProbelightWarning, match="returns probabilities.*`forward=`"):
        explain(Ending(lambda z, h: (z.softmax(1) + (2 * z).softmax(1)) / 2), IMAGES)


@pytest.mark.parametrize("end", [lambda z, h: z, lambda z, h: z.squeeze(), lambda z, h: z.sigmoid().view(-1)])
@pytest.mark.parametrize("dtype", [torch.long, torch.float32, torch.bool])
def test_a_single_logit_is_negated_for_class_zero(end, dtype):
    model, labels = Ending(end, outputs=1), torch.tensor([0, 1, 1, 0])
    found = with_labels(model, labels.to(dtype), chunk_size=3)["saliency"]
    assert_close(found.values, gradient(model.net, IMAGES, 0) * (2 * labels - 1).view(4, 1, 1, 1))
    assert_close(found.confidence, model.net(IMAGES)[:, 0].abs().sigmoid().detach())


def test_multilabel_explains_a_true_label():
    model, labels = Ending(), torch.tensor([[0, 1, 1, 0], [0, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0.0]])
    found, logits = with_labels(model, labels)["saliency"], model(IMAGES).detach()
    assert found.target.tolist() == [1, 3, 0, logits[3].argmax()]
    assert_close(found.confidence, logits.sigmoid().amax(1))


@pytest.mark.parametrize("labels", [torch.tensor([-1.5, 0, 0.2, 7]), torch.tensor([0, 35, 1, 60])])
def test_regression_explains_the_value(labels):
    model = Ending(outputs=1)
    found = with_labels(model, labels)["saliency"]
    assert found.target is None
    assert_close(found.values, gradient(model, IMAGES, 0))
    assert_close((found.label, found.prediction), (labels.float(), model(IMAGES)[:, 0].detach()))


def test_regression_with_several_outputs():
    model, labels = Ending(outputs=3), torch.randn(4, 3)
    found = with_labels(model, labels, target=2)["saliency"]
    assert_close(found.values, gradient(model, IMAGES, 2))
    assert_close(found.label, labels[:, 2])


class UNet(nn.Module):
    def __init__(self, classes, end):
        super().__init__()
        self.top, self.end = nn.Conv2d(3, 4, 3, padding=1), end
        self.bottom = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.ReLU())
        self.up, self.head = nn.ConvTranspose2d(8, 2, 2, 2), nn.Conv2d(6, classes, 1)

    def logits(self, images):
        top = self.top(images).relu()
        return self.head(torch.cat([top, self.up(self.bottom(top))], 1))

    def forward(self, images):
        return self.end(self.logits(images))


@pytest.mark.parametrize(
    ("classes", "end"),
    [(3, lambda z: z), (3, lambda z: {"out": z.softmax(1)}), (1, torch.sigmoid), (1, lambda z: z[:, 0])],
)
def test_segmentation_sums_a_class_over_its_labelled_region(classes, end):
    model, masks, main = UNet(classes, end), torch.zeros(4, 8, 12, dtype=torch.long), max(classes - 1, 1)
    masks[:, 2:5, 1:4], masks[:, 7] = main, 255
    maps = with_labels(model, masks if classes > 1 else masks[:, None].float(), chunk_size=3)
    assert maps["saliency"].target.tolist() == [main] * 4
    assert_close(maps["saliency"].values, gradient(lambda x: model.logits(x)[..., 2:5, 1:4].sum((2, 3)), IMAGES, -1))
    assert maps["gradcam"].layer == "net.bottom"


def test_without_masks_the_predicted_region_is_used():
    model = UNet(1, lambda z: z)
    model.head.bias.data -= model(IMAGES).mean().detach()
    expected = gradient(lambda x: model(x).relu().sum((2, 3)), IMAGES, 0)
    assert_close(explain(model, IMAGES, target=1)["saliency"].values, expected)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(3, 2, 5),
        nn.Conv2d(3, 2, 1, stride=(1, 4)),
        nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample((5, 5))),
        nn.Sequential(nn.Flatten(), nn.Linear(288, 2 * 3 * 4), nn.Unflatten(1, (2, 3, 4))),
    ],
    ids=["cropped", "uneven strides", "resized", "dense"],
)
def test_a_mask_may_have_another_size_than_the_input(layer):
    def over_its_region(x):
        logits = layer(x)
        region = logits.argmax(1) == 1
        return (logits * (region | ~region.flatten(1).any(1)[:, None, None])[:, None]).sum((2, 3))

    assert_close(explain(layer, IMAGES, "saliency", target=1)["saliency"].values, gradient(over_its_region, IMAGES, 1))


@pytest.mark.parametrize("shape", [(10, 9), (17, 2), (8, 12, 3)], ids=["queries", "keypoints", "classes last"])
def test_axes_that_are_not_the_inputs_make_a_mask_only_if_declared(shape):
    model = Ending(lambda z, h: z.view(-1, *shape), outputs=math.prod(shape))
    with pytest.raises(ProbelightError, match=rf"shape \(batch, {shape[0]}, {shape[1]}.*`target=`"):
        explain(model, IMAGES)
    assert explain(model, IMAGES, target=1, task="segmentation")["saliency"].target.tolist() == [1] * 4


def test_as_many_steps_as_classes_are_not_taken_for_a_mask():
    with pytest.raises(ProbelightError, match=r"shape \(batch, 8, 8\).*`target=`"):
        explain(nn.Linear(12, 8), IMAGES[:, 0])


@pytest.mark.slow
def test_detr_asks_for_a_function_and_is_explained_by_it():
    def best_query(output, batch=None):
        return output.logits[..., :-1].amax((1, 2))

    model = hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    photos = normalised(photo_crops(2, 160)[0])
    labels = [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]])}]
    with pytest.raises(ProbelightError, match=r"shape \(batch, 100, 92\).*`target=`"):
        explain(model, photos)
    # Its loss matches boxes in NumPy, under `no_grad`.
    module = module_with(lambda self, batch: self.net(batch, labels=labels * len(batch)), net=model)
    found = validate(ExplanationMonitor("saliency", 2, target=best_query), module, loader(photos))["saliency"].values
    expected = gradient(lambda x: best_query(model(x))[:, None], photos, 0)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_torchvision_detector_is_explained_by_its_best_detection():
    build = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    options = {"min_size": 64, "max_size": 128, "rpn_post_nms_top_n_test": 8, "box_score_thresh": 0}
    model = build(weights_backbone=None, num_classes=3, **options)
    images = [torch.rand(3, 64, 96), torch.rand(3, 96, 64)]
    targets = [{"boxes": torch.tensor([[1.0, 1, 30, 30]]), "labels": torch.tensor([1])}] * 2
    for _ in range(30):  # settles the BatchNorms
        model(images, targets)
    module = module_with(lambda self, batch: self.net(batch[0]), net=model.eval())
    maps = validate(
        ExplanationMonitor(),
        module,
        loader(list(zip(images, targets, strict=True)), collate_fn=lambda pairs: tuple(zip(*pairs, strict=True))),
    )
    assert maps["gradcam"].layer.startswith("net.backbone.body")
    assert list(maps) == ["gradcam", "saliency", "shap", "layercam"]
    assert maps["shap"].heatmap.isfinite().all()
    for row, image in enumerate(images):
        (best,) = model([image.requires_grad_()])
        assert maps["saliency"].target[row] == best["labels"][0]
        expected = torch.autograd.grad(best["scores"][0], image)[0]
        assert expected.abs().max() > 0
        assert_close(maps["saliency"].values[row, :, : image.shape[1], : image.shape[2]], expected)


def test_a_box_without_area_is_still_explained():
    def detect(_, images):
        box, label = torch.tensor([[2.0, 2, 2, 5]]), torch.tensor([1])
        return [{"boxes": box, "labels": label, "scores": image.mean()[None]} for image in images]

    found = explain(Model(detect), [torch.rand(3, 4, 5)], "saliency")["saliency"]
    assert_close(found.values, torch.full((1, 3, 4, 5), 1 / 60))


def test_the_layer_of_a_detector_with_a_head_for_each_scale_is_one_that_all_read():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    assert explain(model, [torch.rand(3, 64, 96)], "gradcam")["gradcam"].layer == "backbone.features.0"


def test_any_function_of_output_and_batch():
    def margin(output, batch):
        return output["z"].gather(1, batch[1][:, None])[:, 0] - output["z"].mean(1)

    model, labels = Ending(lambda z, h: {"z": z, "h": h * 2}), torch.tensor([3, 1, 0, 2])
    maps = with_labels(model, labels, target=margin, chunk_size=3)
    assert_close(maps["saliency"].values, gradient(lambda x: (z := model.net(x)) - z.mean(1, True), IMAGES, labels))
    assert maps["shap"].completeness_error.median() < 0.2


def test_an_output_of_another_shape_asks_for_a_function():
    model = Ending(lambda z, h: z[:, :, None, None, None].expand(-1, -1, 2, 2, 2))
    with pytest.raises(ProbelightError, match=r"shape \(batch, 4, 2, 2, 2\).*`target=`"):
        explain(model, IMAGES)
    found = explain(model, IMAGES, target=lambda output, batch: output[:, 1, 0, 0, 0])["saliency"]
    assert_close(found.values, gradient(model.net, IMAGES, 1))
