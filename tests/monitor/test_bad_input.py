"""Each message names the cause and the argument that cures it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import SubsetRandomSampler

from probelight import ExplanationMonitor, Probe, ProbelightError, ProbelightWarning, explain
from probelight.methods import GradCAM, GradientSHAP, Saliency
from tests.support.training import Classifier, Images, Stream, fit, loader, small_cnn, trainer, validate


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ExplanationMonitor(["grad_cam"]), "Unknown method 'grad_cam'. Did you mean 'gradcam'"),
        (lambda: ExplanationMonitor(["zzz"]), "Choose from: .*saliency"),
        (lambda: ExplanationMonitor([]), "`methods` is empty"),
        (lambda: ExplanationMonitor([3]), "`methods` takes"),
        (lambda: ExplanationMonitor(["gradcam", GradCAM("x")]), "duplicate name 'gradcam'.*`name=`"),
        (lambda: Saliency(name="overview"), "reserved"),
        (lambda: Saliency(name="a/b"), "letters, digits"),
        (lambda: GradientSHAP(samples=0), "`samples` must be"),
        (lambda: GradientSHAP(baselines=0), "`baselines` must be of shape"),
        (lambda: GradCAM(["a", "b"]), "use the method twice"),
        (lambda: ExplanationMonitor(probe=0), "probe is empty"),
        (lambda: ExplanationMonitor(probe={}), "`probe` is an empty"),
        (lambda: ExplanationMonitor(probe=[1, 2]), r"Probe\(indices"),
        (lambda: ExplanationMonitor(probe={"shap": 4}), "both named"),
        (lambda: Probe(indices=[]), "probe is empty"),
        (lambda: Probe(indices=[0.5]), "whole numbers"),
        (lambda: Probe(batch=(torch.zeros(0, 3), torch.zeros(0))), "probe is empty"),
        (lambda: Probe(4, indices=[1]), "not several"),
        (lambda: ExplanationMonitor(target="prediction"), "Did you mean 'predicted'"),
        (lambda: ExplanationMonitor(target=-1), "`target` must be"),
        (lambda: ExplanationMonitor(target=1.5), "`target` must be"),
        (lambda: ExplanationMonitor(metrics=["entropi"]), "Did you mean 'entropy'"),
        (lambda: ExplanationMonitor(on_error="ignore"), "`on_error`.*warn, raise"),
        (lambda: ExplanationMonitor(every_n_validations=0), "`every_n_validations` must be"),
        (lambda: ExplanationMonitor(forward="net"), "`forward` must be a function"),
        (lambda: ExplanationMonitor(class_names="cat"), "list of names"),
        (lambda: ExplanationMonitor(mean=0.5), "both `mean` and `std`"),
        (lambda: ExplanationMonitor(name=""), "`name` must be"),
    ],
)
def test_a_wrong_argument_raises_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("options", "val", "message"),
    [
        ({"methods": [GradCAM("nett.3")]}, None, "Unknown layer 'nett.3'. Did you mean 'net.3'"),
        ({"methods": [GradCAM("3")]}, loader(Stream(Images())), "Did you mean 'net.3'"),
        ({"methods": [GradCAM("net.8")]}, None, "has no grid.*`layer=`"),
        ({"methods": [GradientSHAP(baselines=torch.zeros(2, 3, 4, 4))]}, None, r"`baselines`.*\(n, 3, 12, 10\)"),
        ({"target": 4}, None, "`target` class 4 is out of range: the model has 4 classes"),
        ({"target": lambda output, batch: output}, None, "one score per sample"),
        ({"target": "label", "probe": Probe(batch=torch.rand(2, 3, 8, 8))}, None, "needs labels"),
        ({"input": "image"}, None, "Unknown input 'image'. Did you mean 'images'"),
        ({"probe": Probe(indices=[48])}, None, "48 is out of range.*`indices`"),
        ({"probe": Probe(indices=[0])}, loader(sampler=SubsetRandomSampler([1, 2])), "may be training data"),
        ({"probe": Probe(loader=1)}, None, "`loader=1` is out of range"),
    ],
)
def test_an_argument_that_does_not_fit_raises_before_the_first_step(options, val, message):
    running = trainer(ExplanationMonitor(**options), num_sanity_val_steps=0)
    with pytest.raises(ProbelightError, match=message):
        running.fit(Classifier(), loader(), loader() if val is None else val)
    assert running.global_step == 0


def test_an_unreadable_output_warns_in_the_callback_and_raises_in_explain():
    class Verdicts(nn.Module):
        def forward(self, images):
            return ["cat"] * len(images)

    message = "output cannot be read.*a list with no tensor.*`target=`"
    with pytest.raises(ProbelightError, match=message):
        explain(Verdicts(), torch.rand(2, 3, 8, 8))
    with pytest.warns(ProbelightWarning, match=message):
        assert fit(ExplanationMonitor(forward=lambda module, batch: Verdicts()(batch[0]))).global_step == 4


def test_labels_out_of_range_are_named_and_predictions_explained():
    class CountsFromOne(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("accuracy", (self(batch[0]).argmax(1) + 1 == batch[1]).float().mean())

    dataset, monitor = Images(), ExplanationMonitor(["saliency"])
    dataset.answers += 1
    with pytest.warns(ProbelightWarning, match="holds class 4, which is out of range.*`label=`"):
        fit(monitor, model=CountsFromOne(), val=loader(dataset))
    assert torch.equal(monitor.latest["saliency"].target, monitor.latest["saliency"].prediction)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (torch.zeros(0, 3, 8, 8), {}, "`inputs` is empty"),
        (None, {}, "holds no tensor"),
        (torch.zeros(2, 3, 8, 8), {"target": ["cat", "dog"]}, "`target` must be classes"),
        (torch.zeros(3, 3, 8, 8), {"target": [0, 1]}, "one for each of the 3 samples"),
        (torch.zeros(2, 3, 8, 8), {"target": torch.tensor([0, -1])}, "class -1 is out of range"),
    ],
)
def test_explain_refuses_bad_input(inputs, options, message):
    with pytest.raises(ProbelightError, match=message):
        explain(small_cnn(), inputs, **options)


def test_numbers_may_come_from_numpy():
    model, images = small_cnn(), torch.randn(3, 3, 8, 8)

    def values(number, classes, baselines):
        method = GradientSHAP(number(4), baselines)
        return explain(model, images, method, target=classes, chunk_size=number(2), seed=number(1))["shap"].values

    assert torch.equal(values(np.int64, np.array([2, 0, 1]), images.numpy()[:1]), values(int, [2, 0, 1], images[:1]))
    assert torch.equal(values(np.int32, np.int64(2), None), values(int, 2, None))
    monitor = ExplanationMonitor(
        "saliency", np.int64(3), target=np.int64(1), seed=np.int64(5), time_budget=np.float32(1)
    )
    assert validate(monitor)["saliency"].target.tolist() == [1, 1, 1]
