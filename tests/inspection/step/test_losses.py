"""The step's loss gives the scores, the task and the labels."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

from probelight import ProbelightError, ProbelightWarning, RepresentationMonitor, explain
from tests.support.steps import ROWS, Stepping, assert_explains, batches, dense_cnn, logit, mlp, saliency, table
from tests.support.training import Model, small_cnn, trainer

REGRESSION_LOSSES = {
    "squared": F.mse_loss,
    "labels first": lambda scores, y: F.l1_loss(y, scores),
    "module": nn.HuberLoss(),
    "likelihood": lambda scores, y: F.gaussian_nll_loss(scores, y, torch.ones_like(y)),
    "counts": F.poisson_nll_loss,
    "by hand": lambda scores, y: (scores - y).square().mean(),
}


@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
@pytest.mark.parametrize("outputs", [1, 3])
def test_targets_of_zero_and_one_are_values_under_a_regression_loss(loss, outputs, written):
    net, x, y = nn.Sequential(mlp(6, outputs), nn.Sigmoid()), table()[0], torch.randint(2, (32, outputs)).float()
    found = saliency(Stepping(lambda m, b: REGRESSION_LOSSES[loss](m.net(b[0]), b[1]), net=net), batches(x, y))
    assert_explains(found, lambda x: net(x)[:, 0], x)
    assert_close(found.label, y[ROWS, 0])
    assert not [text for text in written if "class" in text]


@pytest.mark.parametrize(
    ("build", "shape", "first_variable"),
    [
        (lambda: dense_cnn(2), (3, 8, 10), lambda y: y[:, 0]),
        (lambda: nn.Sequential(dense_cnn(1), nn.Flatten(1, 2)), (3, 8, 10), lambda y: y),
        (lambda: nn.Sequential(nn.Flatten(), mlp(36, 12), nn.Unflatten(1, (4, 3))), (12, 3), lambda y: y[..., 0]),
        (lambda: nn.Sequential(nn.Flatten(), mlp(12, 12), nn.Unflatten(1, (12, 1))), (12, 1), lambda y: y),
    ],
    ids=["two maps", "depth", "forecast", "forecast as long as its history"],
)
def test_regression_on_a_grid_sums_the_first_variable(build, shape, first_variable, caplog):
    net, x = build(), torch.randn(32, *shape)
    y = torch.randint(2, net(x).shape).float()
    found = saliency(Stepping(lambda m, b: F.l1_loss(m.net(b[0]), b[1]), net=net), batches(x, y))
    assert_explains(found, lambda x: first_variable(net(x)), x)
    assert_close(found.label, first_variable(y)[ROWS].flatten(1).mean(1))
    assert "task: regression" in caplog.text


def cox(risks, events):
    return -((risks[:, 0] - risks[:, 0].logcumsumexp(0)) * events).sum()


@pytest.mark.parametrize(
    "loss", [cox, lambda s, y: F.soft_margin_loss(s[:, 0], 2.0 * y - 1), lambda s, y: s.exp().mean()]
)
def test_an_unknown_loss_explains_the_raw_output(loss, caplog):
    net, x, y = mlp(6, 1), table()[0], torch.arange(32) % 2
    found = saliency(Stepping(lambda m, b: loss(m.net(b[0]), b[1]), net=net), batches(x, y))
    assert_explains(found, net, x)
    assert found.target is None
    assert found.label is None or found.label.is_floating_point()
    assert "explaining the raw output" in caplog.text


def focal(scores, y):
    log_p = scores.log_softmax(-1).gather(1, y[:, None])
    return -((1 - log_p.exp()) ** 2 * log_p).mean()


@pytest.mark.parametrize("loss", [focal, lambda s, y: -(F.one_hot(y, 3) * s.softmax(1).log()).sum()])
def test_a_softmax_written_out_shows_classes_and_their_labels(loss):
    net, (x, y) = mlp(), table()
    found = saliency(Stepping(lambda m, b: loss(m.net(b[0]), 2 - b[1]), net=net), batches(x, y))
    assert_explains(found, logit(net, 2 - y), x)


def test_a_dice_loss_shows_a_segmentation():
    def dice(m, batch):
        shares, truth = m.net(batch[0]).softmax(1).flatten(2), F.one_hot(batch[1].flatten(1), 3).transpose(1, 2)
        return 1 - (2 * (shares * truth).sum(2) / (shares + truth).sum(2)).mean()

    net, x, masks = dense_cnn(), torch.randn(32, 3, 8, 10), 2 * (torch.rand(32, 8, 10) < 0.3)
    assert_explains(saliency(Stepping(dice, net=net), batches(x, masks)), lambda x: net(x)[:, 2] * (masks == 2), x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, y: F.cross_entropy(s, y, ignore_index=0),
        lambda s, y: F.cross_entropy(s[y > 0], (y - (y == 0).long())[y > 0]),
    ],
    ids=["ignore_index", "mask"],
)
def test_samples_that_the_loss_passes_over_are_explained_for_their_prediction(loss):
    net, (x, y) = mlp(), table()
    found = saliency(Stepping(lambda m, b: loss(m.net(b[0]), b[1]), net=net), batches(x, y))
    assert_explains(found, logit(net, y.where(y > 0, net(x).argmax(1))), x)


@pytest.mark.parametrize("frozen", [True, False])
def test_the_student_is_explained_wherever_its_teacher_stands(frozen):
    def step(m, batch):
        taught = m.teacher(batch[0])
        m.log("teacher_loss", F.cross_entropy(taught, batch[1]).item())
        scores = m.student(batch[0])
        return F.kl_div(scores.log_softmax(1), taught.softmax(1), reduction="sum") + F.cross_entropy(scores, batch[1])

    module, (x, y) = Stepping(step, teacher=mlp().requires_grad_(not frozen), student=mlp()), table()
    assert_explains(saliency(module, batches(x, y)), logit(module.student, y), x)


@pytest.mark.parametrize(("output", "head"), [(None, 0), (0, 0), (1, 1)])
def test_each_head_has_its_own_labels(output, head):
    def step(m, batch):
        first, second = m.net(batch[0])
        return F.cross_entropy(first, batch[2]) + F.cross_entropy(second, batch[1])

    net, (x, y) = Model(lambda m, x: (m.a(x), m.b(x)), a=mlp(), b=mlp()), table()
    found = saliency(Stepping(step, net=net), batches(x, y, 2 - y), output=output)
    assert_explains(found, logit((net.a, net.b)[head], (2 - y, y)[head]), x)


@pytest.mark.parametrize("returns_scores", [True, False])
def test_a_loss_inside_the_model_shows_its_scores_and_labels(returns_scores):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(6, 5)

        def forward(self, x, y):
            scores = self.body(x)[:, 1:4]
            loss = F.cross_entropy(scores, 2 - y)
            return {"loss": loss, "scores": scores} if returns_scores else {"loss": loss}

    net, (x, y) = Net(), table()
    found = saliency(Stepping(lambda m, b: m.net(*b)["loss"], net=net), batches(x, y))
    assert_explains(found, logit(net.body, 3 - y), x)


def test_a_target_that_is_larger_than_the_input_is_not_explained():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(6, 40)

        def forward(self, wanted, x):
            return F.l1_loss(wanted, self.body(x))

    net, x = Net(), table()[0]
    found = saliency(Stepping(lambda m, b: m.net(*b), net=net), batches(torch.randn(32, 40), x))
    assert_explains(found, lambda x: net.body(x)[:, 0], x)


def test_names_decide_nothing_that_the_step_shows():
    def step(m, batch):
        return F.cross_entropy(m.gloss_net(batch["target"]) + m.criterion(batch["age"]), batch["masked"])

    module, (x, y) = Stepping(step, gloss_net=mlp(), criterion=mlp(1)), table()
    records = [{"target": row, "age": torch.rand(1), "masked": label} for row, label in zip(x, y, strict=True)]
    assert_explains(saliency(module, DataLoader(records, 16)), logit(module.gloss_net, y), x)


def simclr(m, batch):
    z = F.normalize(m.net(torch.cat(batch[:2])))
    return F.cross_entropy((z @ z.T).fill_diagonal_(-9), torch.arange(len(z)).roll(len(z) // 2))


CONTRASTIVE = {
    "joined views": simclr,
    "two towers": lambda m, b: F.cross_entropy(m.net(b[0]) @ m.net(b[1]).T, torch.arange(len(b[0]))),
    "triplets": lambda m, b: F.triplet_margin_loss(m.net(b[0]), m.net(b[1]), m.net(b[1].roll(1, 0))),
    "regression between views": lambda m, b: F.mse_loss(m.net(b[0]), m.net(b[1])),
    "distances within classes": lambda m, b: (torch.cdist(z := m.net(b[0]), z) * (b[2][:, None] == b[2])).mean(),
}


@pytest.mark.parametrize("name", CONTRASTIVE)
def test_embeddings_need_a_partner_and_their_layers_are_watched_without_one(name):
    images, labels = torch.rand(64, 3, 8, 10), torch.arange(64) % 2
    module, data = Stepping(CONTRASTIVE[name], net=small_cnn(outputs=8)), batches(images, images.flip(3), labels)
    if name == "distances within classes":
        with pytest.warns(ProbelightWarning, match="embeddings and not class scores.*`target=`"):
            assert saliency(module, data) is None
    else:
        found, net = saliency(module, data), module.net.eval()
        partners = net(images.flip(3)).detach()
        assert_explains(found, lambda x: F.cosine_similarity(net(x), partners), images)
    running = trainer(RepresentationMonitor())
    running.fit(module, data, data)
    assert {"xai/representation/net/cka", "xai/representation/net/probe_accuracy"} <= running.callback_metrics.keys()


def test_an_embedding_is_explained_by_a_function():
    net, x = mlp(6, 8), table()[0]
    found = saliency(Stepping(CONTRASTIVE["two towers"], net=net), batches(x, -x), target=lambda z, _: z.norm(dim=1))
    assert_explains(found, lambda x: net(x).norm(dim=1), x)


@pytest.mark.parametrize("end", [F.normalize, nn.LayerNorm(8)])
def test_explain_refuses_an_output_that_is_normalised(end):
    with pytest.raises(ProbelightError, match=r"as an embedding is.*`target=`"):
        explain(Model(lambda m, x: end(m.net(x)), net=mlp(6, 8)), table()[0])


def test_a_head_is_chosen_by_its_modules_name():
    def step(m, batch):
        return F.cross_entropy(m.colour(batch[0]), batch[1]) + F.cross_entropy(m.size(batch[0]), batch[2])

    module, (x, y) = Stepping(step, colour=mlp(), size=mlp()), table()
    assert_explains(saliency(module, batches(x, y, 2 - y), output="size"), logit(module.size, 2 - y), x)
    with pytest.raises(ProbelightError, match="Did you mean 'size'"):
        saliency(module, batches(x, y, 2 - y), output="sizes")


def test_under_deep_supervision_the_main_head_is_explained():
    def step(m, batch):
        return sum(F.cross_entropy(scores, batch[1]) for scores in m.net(batch[0]).values())

    net, (x, y) = Model(lambda m, x: {"aux": m.a(x), m.name: m.b(x)}, a=mlp(), b=mlp(), name="logits"), table()
    assert_explains(saliency(Stepping(step, net=net), batches(x, y)), logit(net.b, y), x)
    net.name = "deep"
    with pytest.warns(ProbelightWarning, match=r"several outputs, with `net\[aux\]`, `net\[deep\]`.*`output=`"):
        saliency(Stepping(step, net=net), batches(x, y))


def test_a_binary_loss_for_each_class_is_one_loss_on_classes():
    def step(m, batch):
        scores = m.net(batch[0])
        return sum(F.binary_cross_entropy_with_logits(scores[:, c], (batch[1] == c).float()) for c in range(3))

    net, (x, y) = mlp(), table()
    assert_explains(saliency(Stepping(step, net=net), batches(x, y)), logit(net, y), x)


def test_without_a_loss_labels_are_taken_as_the_step_hands_them_on():
    def step(m, batch):
        m.kept = (m.net(batch[0]), batch[1] - 1)
        return 0.0

    net, (x, y) = mlp(6, 4), table()
    assert_explains(saliency(Stepping(step, net=net), batches(x, y + 1)), logit(net, y), x)


def test_labels_in_another_coding_than_the_outputs_are_not_used():
    net, (x, y) = mlp(6, 4), table()
    module = Stepping(lambda m, b: (m.net(b[0]).argmax(1) + 1 == b[1]).float().mean(), net=net)
    assert_explains(saliency(module, batches(x, y + 1)), lambda x: net(x).amax(1), x)
