"""Statistics of faithfulness and localisation, against Captum and closed forms."""

import captum.attr
import captum.metrics
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from probelight import ExplanationMonitor, ProbelightError, explain, metrics
from probelight.metrics import functional
from probelight.metrics.localisation import cut_objects
from tests.methods.test_defaults import Function
from tests.support.logs import picture
from tests.support.networks import separate_relus
from tests.support.training import Classifier, Images, Model, loader, trainer, validate


def test_deletion_and_insertion_follow_the_maps_order():
    model, x = nn.Linear(4, 2, bias=False), torch.ones(1, 4)
    model.weight.data = torch.tensor([[0.0, 0, 0, 0], [1, -2, 4, 0.5]])
    maps = explain(model, x, "input_x_gradient", target=1)["input_x_gradient"]
    for kind, logits in ((metrics.Deletion, [3.5, -0.5, -1.5, -2, 0]), (metrics.Insertion, [0, 4, 5, 5.5, 3.5])):
        assert_close(kind(steps=4)(maps, model, x), torch.trapezoid(torch.tensor(logits).sigmoid(), dx=0.25))
    # The second baseline is the sample itself, whose curve is flat.
    both = metrics.Deletion(steps=4, baselines=torch.cat([0 * x, x]))(maps, model, x)
    assert_close(both, (metrics.Deletion(steps=4)(maps, model, x) + torch.tensor(3.5).sigmoid()) / 2)
    assert metrics.AverageDrop()(maps, model, x) == 0
    wrong = torch.tensor([[0.0, 1, 0.5, 0]])
    assert_close(metrics.AverageDrop()(wrong, model, x, target=1), 1 - 0.5 / torch.tensor(3.5).sigmoid())


@pytest.mark.parametrize("method", ["saliency", "input_x_gradient"])
def test_infidelity_matches_captum(method):
    model, images, seen = separate_relus(), torch.randn(1, 3, 14, 14).double(), []
    maps, gradient = (explain(model, images, name, target=1)[name] for name in (method, "saliency"))
    hook = model.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone()))
    ours = metrics.Infidelity()(maps, model, images)
    hook.remove()
    options = {"target": 1, "n_perturb_samples": 32, "normalize": True}
    theirs = captum.metrics.infidelity(model, lambda x: (x - seen[-1], seen[-1]), images, gradient.values, **options)
    mean_square = (model(images) - model(seen[-1]))[:, 1].square().mean()
    assert float(ours) == pytest.approx(float(theirs / mean_square.detach()), rel=1e-4)


@pytest.mark.parametrize(("shape", "kind"), [((6,), "table"), ((40,), "signal"), ((8, 8), "image"), ((2, 9), "signal")])
@pytest.mark.parametrize("method", ["saliency", "smoothgrad", "input_x_gradient", "shap", "occlusion"])
def test_the_exact_map_of_a_linear_model_has_no_infidelity(shape, kind, method):
    x = torch.randn(4, *shape).double()
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 3)).double()
    assert abs(metrics.Infidelity()(explain(model, x, method, kind=kind)[method], model, x)) < 1e-6


def test_a_cam_shaped_like_the_input_is_not_taken_for_a_gradient():
    model = Model(lambda m, x: m.conv(x[:, None]).sum(2), conv=nn.Conv1d(1, 2, 1, bias=False))
    model.conv.weight.data.abs_()
    x = torch.rand(3, 20)
    assert abs(metrics.Infidelity()(explain(model, x, "hirescam")["hirescam"], model, x)) < 1e-6


ON_MODEL = [getattr(metrics, name) for name in ("Deletion", "AverageDrop", "Infidelity", "Sensitivity")]


class TwoInputsAndOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(9, 3), nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, large, small):
        return {"logits": self.wide(large), "side": self.narrow(small)}


@pytest.mark.parametrize("kind", ON_MODEL)
@pytest.mark.parametrize("as_mapping", [False, True])
def test_a_statistic_alone_follows_the_input_and_output_that_were_explained(kind, as_mapping):
    model, large, small = TwoInputsAndOutputs(), torch.randn(4, 9), torch.randn(4, 5)
    maps = explain(model, (large, small), "saliency", input=1, output="side")["saliency"]
    assert maps.input == "small"
    expected = kind()(explain(model.narrow, small, "saliency")["saliency"], model.narrow, small, "saliency")
    inputs = {"small": small, "large": large} if as_mapping else (large, small)
    assert_close(kind()(maps, model, inputs, "saliency"), expected)


def test_bare_heatmaps_take_the_options_of_explain():
    model, inputs, heatmaps = TwoInputsAndOutputs(), (torch.randn(4, 9), torch.randn(4, 5)), torch.rand(4, 5)
    expected = metrics.Deletion()(heatmaps, model.narrow, inputs[1])
    assert_close(metrics.Deletion()(heatmaps, model, inputs, input="small", output="side"), expected)
    with pytest.raises(ProbelightError, match="Pass the inputs that were explained"):
        metrics.Deletion()(heatmaps, model, inputs)


def test_a_statistic_alone_follows_the_task():
    model, x = nn.Linear(2, 3, bias=False), torch.ones(1, 2)
    model.weight.data[0] = torch.tensor([3.0, 1])
    maps = explain(model, x, "saliency", target=0, task="regression")["saliency"]
    assert_close(metrics.Deletion(steps=2)(maps, model, x), torch.trapezoid(torch.tensor([4.0, 1, 0]), dx=0.5))


def test_a_method_is_run_again_with_the_seed_of_its_maps():
    model, x = TwoInputsAndOutputs().narrow, torch.randn(4, 5)
    assert metrics.Sensitivity(radius=0)(explain(model, x, "shap", seed=3)["shap"], model, x, "shap") < 1e-6


def test_a_target_function_must_be_passed_again():
    def margin(output, _):
        return output[:, 0] - output[:, 1]

    model, x = nn.Linear(5, 3), torch.randn(4, 5)
    maps = explain(model, x, "saliency", target=margin)["saliency"]
    assert metrics.Infidelity()(maps, model, x, target=margin) < 1e-6
    by_class = metrics.PerClass(metrics.Infidelity())
    by_class.update(maps, model, x, target=margin)
    assert max(by_class.compute().values()) < 1e-6
    with pytest.raises(ProbelightError, match="explain a `target` function"):
        metrics.Infidelity()(maps, model, x)


def test_sensitivity_matches_captum():
    model, images, seen = separate_relus(), torch.randn(1, 3, 10, 10).double(), []
    maps = explain(model, images, "saliency", target=1)["saliency"]
    hook = model.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone()))
    ours = metrics.Sensitivity(radius=0.1)(maps, model, images, "saliency")
    hook.remove()
    noisy = torch.cat(seen)[-8:]
    assert 0.09 < (noisy - images).abs().max() <= 0.1
    saliency = captum.attr.Saliency(model).attribute
    theirs = captum.metrics.sensitivity_max(saliency, images, lambda x: noisy, n_perturb_samples=8, target=1, abs=False)
    assert float(ours) == pytest.approx(float(theirs), rel=1e-5)
    with pytest.raises(ProbelightError, match="runs the method again"):
        metrics.Sensitivity()(maps, model, images)


def test_randomization_tells_a_map_of_the_input_from_one_of_the_weights():
    def edges(score, inputs):
        return inputs

    model, x = nn.Linear(2000, 2), torch.randn(3, 2000)
    weights = model.weight.clone()
    for method, expected in ((edges, 1), ("saliency", 0)):
        (maps,) = explain(model, x, method).values()
        assert metrics.Randomization()(maps, model, x, method) == pytest.approx(expected, abs=0.06)
    assert torch.equal(model.weight, weights)


def test_localisation_against_masks_and_boxes():
    maps, masks = torch.zeros(3, 6, 8), torch.zeros(3, 6, 8)
    maps[:, 1, 2], maps[:, 4, 6], maps[:, 0, 0] = 5, 4, 1 - 1e-6
    masks[0, 1:3, 1:4], masks[1, 4:, 6:] = 1, 1  # the third has no object
    boxes = [torch.tensor([[1, 1, 4, 3]]), torch.tensor([6, 4, 8, 6]), torch.zeros(0, 4)]
    for objects in (masks, boxes, masks.repeat_interleave(2, 1).repeat_interleave(2, 2)[:, None]):
        assert metrics.PointingGame()(maps, objects) == 0.5
        assert metrics.MassInside()(maps, objects) == pytest.approx(0.45)
        assert metrics.IoU()(maps, objects) == pytest.approx((1 / 7 + 1 / 5) / 2)
    with pytest.raises(ProbelightError, match="in pixels"):
        metrics.IoU()(maps, torch.tensor([0.1, 0.1, 0.5, 0.5]).expand(3, 4))


def test_grabcut_grows_the_salient_part_into_the_whole_object():
    image, masks, maps = 0.2 * torch.rand(1, 3, 40, 40), torch.zeros(1, 40, 40), 0.1 * torch.rand(1, 40, 40)
    image[:, 0, 8:30, 10:28] += 0.7
    masks[:, 8:30, 10:28] = 1
    maps += 0.2 * masks
    maps[:, 10:19, 12:21] = 1
    assert torch.equal(cut_objects(image, maps), masks.bool())
    assert metrics.GrabCut()(maps, masks, image) == 1


def test_any_statistic_per_class_and_for_mistakes():
    x, labels = torch.rand(6, 5), torch.tensor([0, 1, 1, 0, 1, 1])
    maps = explain(Function(lambda x: x.square().sum(1)), x, "saliency", target=labels)["saliency"]
    gini, by_class, by_outcome = (
        functional.gini(2 * x),
        metrics.PerClass(metrics.Gini()),
        metrics.RightAndWrong(metrics.Gini()),
    )
    for grouped in (by_class, by_outcome):
        grouped.update(maps, labels=labels)
    assert_close(by_class.compute(), {"class_0": gini[[0, 3]].mean(), "class_1": gini[[1, 2, 4, 5]].mean()})
    assert_close(by_outcome.compute(), {"wrong": gini[[0, 3]].mean(), "right": gini[[1, 2, 4, 5]].mean()})


def test_the_callback_logs_what_the_classes_compute_alone(tmp_path):
    names = ["deletion", "insertion", "average_drop", "infidelity", "sensitivity", "randomization", "pointing_game"]
    names += ["mass_inside", "iou", "grabcut", "per_class:deletion", "right_and_wrong:gini"]
    model, images, boxes = Classifier(), Images(), torch.tensor([2, 2, 8, 9]).expand(48, 4)
    monitor = ExplanationMonitor(["saliency", "gradcam"], metrics=names, masks=2)
    running = trainer(monitor)
    running.validate(model, loader(TensorDataset(images.images, images.answers, boxes)), verbose=False)
    logged = {key.removeprefix("xai/saliency/"): value for key, value in running.callback_metrics.items()}
    found = monitor.latest["saliency"]
    inputs = images.images[found.index]
    for kind in (
        metrics.Deletion,
        metrics.Insertion,
        metrics.AverageDrop,
        metrics.Infidelity,
        metrics.Sensitivity,
        metrics.Randomization,
    ):
        assert_close(logged[kind.name], kind()(found, model, inputs, "saliency"))
    assert_close(logged["iou"], metrics.IoU()(found, boxes[:16]))
    assert_close(logged["deletion/class_2"], found.measures["deletion"][found.label == 2].mean())
    assert_close(logged["gini/wrong"], functional.gini(found.heatmap)[found.label != found.prediction].mean())
    assert {"deletion_random", "insertion_random", "grabcut"} <= logged.keys()
    for key in ("deletion", "insertion", "saliency/objects"):
        assert picture(tmp_path, key).std() > 10


def test_a_configured_statistic_is_not_replaced_by_its_name():
    monitor = ExplanationMonitor("saliency", metrics=[metrics.Deletion(steps=3), "per_class:deletion"])
    assert validate(monitor)["saliency"].measures["deletion_curve"].shape == (16, 4)
    with pytest.raises(ProbelightError, match="Two metrics are named 'iou'"):
        ExplanationMonitor(metrics=[metrics.IoU(0.2), metrics.IoU(0.5)])
