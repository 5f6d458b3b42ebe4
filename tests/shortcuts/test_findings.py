"""Artefacts in real photos, sounds, texts and tables, with models that read them by a formula or learn to."""

import pickle
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from probelight import ProbelightError, ShortcutDetector
from tests.monitor.test_faults import warned
from tests.shortcuts.test_shortcuts import Fixed, mark, scenes
from tests.support.photos import normalised, photo_crops
from tests.support.training import Classifier, Model, fit, loader, trainer

COUNT = 240
LABELS = torch.randperm(COUNT, generator=torch.Generator().manual_seed(0)) % 3
HAS = (LABELS == 1) & (torch.arange(COUNT) % 10 > 0)
PHOTOS = photo_crops(COUNT, 32)[0]
STICKER = torch.tensor([1.0, 0, 1]).view(3, 1, 1) * (torch.arange(49).view(7, 7) % 5 > 0)


def with_sticker(images, moves):
    images = images.clone()
    for image, (top, left) in zip(images, (torch.randint(26, (COUNT, 2)) * moves).tolist(), strict=True):
        image[:, top : top + 7, left : left + 7] = STICKER
    return images


def magenta(x):
    return 8 * F.avg_pool2d(torch.minimum(x[:, 0], x[:, 2]) - x[:, 1], 4, 1).amax((1, 2)) - 4


def grain(x):
    return x.diff(2, -1).diff(2, -2).abs().flatten(1).quantile(0.3, 1)


# The cue, the artefact, and a formula that is positive where a sample has it
ARTEFACTS = {
    "sticker": ("region", lambda x: with_sticker(x, False), magenta),
    "moving sticker": ("patch", lambda x: with_sticker(x, True), magenta),
    "tint": (
        "colour",
        lambda x: 0.6 * x + 0.4 * torch.tensor([0, 0, 1]).view(3, 1, 1),
        lambda x: 20 * (x[:, 2].amin((1, 2)) - x[:, 1].amin((1, 2)) - 0.2),
    ),
    "greyscale": (
        "colour",
        lambda x: x.mean(1, True).expand_as(x),
        lambda x: 3 - 200 * (x - x.mean(1, True)).abs().mean((1, 2, 3)),
    ),
    "noise": ("texture", lambda x: x + 0.15 * torch.randn_like(x), lambda x: 20 * (grain(x) - 0.2)),
    "bars": (
        "frame",
        lambda x: F.pad(x[:, :, 4:-4], (0, 0, 4, 4)),
        lambda x: 3 - 60 * x[:, :, [0, 1, -1]].abs().mean((1, 2, 3)),
    ),
}


def cheat(evidence, **parts):
    """Says class 1 where there is evidence, and else class 0."""

    def run(m, x):
        lead = evidence(*([m] if parts else []), x) + 0 * m.unused
        return torch.stack([-lead, lead, torch.full_like(lead, -9)], 1)

    return Classifier(Model(run, unused=nn.Parameter(torch.zeros(())), **parts))


def planted(plain, marked, has=HAS):
    data = TensorDataset(torch.where(has.view(-1, *[1] * (plain.ndim - 1)), marked, plain), LABELS)
    data.classes = ["ant", "<bee>", "wasp"]
    return data


def logged(detector, model, data, precision=32):
    running = trainer(detector, precision=precision)
    running.validate(model, loader(data, 120), verbose=False)
    return {key.removeprefix("xai/shortcut/"): float(value) for key, value in running.callback_metrics.items()}


def the_finding(model, data, precision=32, **options):
    detector = ShortcutDetector(on_error="raise", **options)
    with warned("predictions depend on"):
        values = logged(detector, model, data, precision)
    (finding,) = detector.findings
    assert values["score"] == pytest.approx(finding.effect) == pytest.approx(values[finding.cue])
    return finding


def assert_unties(finding, evidence, inputs):
    """After the remedy, the class has the cue about as often as the others do."""
    remedy = pickle.loads(pickle.dumps(finding.remedy()))
    changed = torch.cat([remedy(inputs) for _ in range(3)])
    has, own = (evidence(changed) > 0).float(), (LABELS == 1).repeat(3)
    assert (changed.shape[1:], changed.dtype) == (inputs.shape[1:], inputs.dtype)
    assert has.mean() > 0.1
    assert abs(has[own].mean() - has[~own].mean()) < 0.2


@pytest.mark.parametrize("name", ARTEFACTS)
def test_an_artefact_in_photos_is_named_counted_and_untied(name):
    cue, artefact, evidence = ARTEFACTS[name]
    data = planted(PHOTOS, artefact(PHOTOS))
    finding = the_finding(cheat(evidence), data)
    assert (finding.cue, finding.label) == (cue, 1)
    assert len(finding.carriers) == 32
    assert HAS[finding.carriers].all()
    assert f'{int(HAS.sum())} of 80 samples of class "<bee>" have it, and 0% of the others' in str(finding)
    if cue == "region":
        assert all(start == 0 and 7 <= stop <= 10 for start, stop in finding.where["box"])
    assert_unties(finding, evidence, data.tensors[0])


@pytest.mark.parametrize("name", ARTEFACTS)
def test_an_artefact_on_a_random_half_is_no_shortcut_even_if_the_model_reads_it(name):
    _, artefact, evidence = ARTEFACTS[name]
    data = planted(PHOTOS, artefact(PHOTOS), torch.rand(COUNT) < 0.5)
    assert logged(ShortcutDetector(), cheat(evidence), data)["score"] < 0.05


def test_an_artefact_that_the_model_ignores_is_logged_and_no_finding():
    images = ARTEFACTS["tint"][1](PHOTOS)
    data = TensorDataset(planted(PHOTOS, images).tensors[0], LABELS, LABELS == 1)
    options = {"label": 1, "forward": lambda m, batch: m(batch[0]) * 0 + F.one_hot(batch[2].long(), 3) * 5.0}
    values = logged(ShortcutDetector(**options), cheat(magenta), data)
    assert [values[key] for key in ("score", "region", "patch", "colour", "texture", "frame")] == [0] * 6


def test_an_allowed_cue_is_logged_and_never_alerts():
    _, artefact, evidence = ARTEFACTS["tint"]
    values = logged(ShortcutDetector(allow="colour"), cheat(evidence), planted(PHOTOS, artefact(PHOTOS)))
    assert values["colour"] > 0.5 > 0.1 > values["score"]
    with pytest.raises(ProbelightError, match="Did you mean 'colour'"):
        ShortcutDetector(allow=["color"])


@pytest.mark.parametrize("form", ["normalised", "bytes", "channels last", "volume"])
def test_the_form_of_the_input_does_not_matter(form):
    to, back = {
        "normalised": (normalised, lambda x: (x - normalised(torch.zeros(3, 1, 1))) * 0.226),
        "bytes": (lambda x: (255 * x).round().byte(), lambda x: x.float() / 255),
        "channels last": (lambda x: x.permute(0, 2, 3, 1).contiguous(), lambda x: x.permute(0, 3, 1, 2)),
        "volume": (lambda x: x[:, :, None].repeat(1, 1, 4, 1, 1), lambda x: x.mean(2)),
    }[form]
    _, artefact, evidence = ARTEFACTS["tint"]
    data = planted(to(PHOTOS), to(artefact(PHOTOS)))
    finding = the_finding(cheat(lambda x: evidence(back(x))), data)
    assert (finding.region, finding.label) == ("a blue cast", 1)
    assert_unties(finding, lambda x: evidence(back(x)), data.tensors[0])


def test_two_artefacts_are_two_findings():
    (_, sticker, _), (_, noise, noisy) = ARTEFACTS["moving sticker"], ARTEFACTS["noise"]
    data = planted(planted(PHOTOS, sticker(PHOTOS)).tensors[0], noise(PHOTOS), LABELS == 2)
    model = Model(
        lambda m, x: torch.stack([m.zero.expand(len(x)), magenta(x), noisy(x)], 1), zero=nn.Parameter(torch.zeros(()))
    )
    with warned("depend", "depend"):
        logged(detector := ShortcutDetector(), Classifier(model), data)
    assert {(found.cue, found.label) for found in detector.findings} == {("patch", 1), ("texture", 2)}


TIME = torch.arange(2048.0)
TONE = (0.9 * TIME).sin()


def clips():
    """A burst at a random pitch and time, over faint noise."""
    start = torch.randint(1200, (COUNT, 1, 1))
    bursts = (TIME * (0.1 + 0.4 * torch.rand(COUNT, 1, 1))).sin() * ((start < TIME) & (start + 600 > TIME))
    return bursts * (0.5 + torch.rand(COUNT, 1, 1)) + 0.01 * torch.randn(COUNT, 1, 2048)


@pytest.mark.parametrize(
    ("cue", "words", "artefact", "evidence"),
    [
        ("texture", "a steady tone at 0.14", lambda x: x + 0.05 * TONE, lambda x: 200 * (x * TONE).mean((1, 2)) - 2),
        (
            "texture",
            "a raised noise floor",
            lambda x: x + 0.1 * torch.randn_like(x),
            lambda x: 100 * x.diff(3).abs().median(2)[0][:, 0] - 10,
        ),
        ("colour", "a low gain", lambda x: 0.1 * x, lambda x: 3 - 20 * x.std((1, 2))),
        ("frame", "a short length", lambda x: x * (TIME < 1850), lambda x: 3 - 800 * x[..., -100:].abs().mean((1, 2))),
    ],
)
def test_artefacts_of_a_recording(cue, words, artefact, evidence):
    data = planted(plain := clips(), artefact(plain))
    finding = the_finding(cheat(evidence), data, kind="signal")
    assert (finding.cue, finding.label, finding.region[: len(words)]) == (cue, 1, words)
    assert_unties(finding, evidence, data.tensors[0])


def test_the_length_of_a_text_moves_with_its_mask():
    class Counting(Classifier):
        def loss(self, batch):
            return F.cross_entropy(self.net(batch["input_ids"], batch["attention_mask"]), batch["labels"])

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(900, 1)

        def forward(self, ids, attention_mask):
            lead = 9 - attention_mask.sum(1) + 0.01 * self.words(ids).sum((1, 2))
            return torch.stack([-lead, lead, lead - 99], 1)

    masks = (torch.arange(16) < torch.where(HAS, 4, 11)[:, None] + torch.randint(4, (COUNT, 1))).long()
    rows = zip(torch.randint(1, 900, (COUNT, 16)) * masks, masks, LABELS, strict=True)
    data = [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows]
    finding = the_finding(Counting(Net()), data)
    assert (finding.cue, finding.region, finding.label) == ("frame", "a short length", 1)
    ids = torch.stack([row["input_ids"] for row in data])
    with pytest.raises(ProbelightError, match=r"remedy\(ids, attention_mask\)"):
        finding.remedy()(ids)
    ids, mask = finding.remedy()(ids, masks)
    assert torch.equal(ids > 0, mask > 0)
    assert (mask.sum(1) < 9)[HAS].float().mean() < 0.5


def test_boilerplate_is_named_whole():
    ids = torch.randint(9, 900, (COUNT, 20))
    marked = ids.scatter(
        1, torch.randint(1, 16, (COUNT, 1)) + torch.arange(3), torch.tensor([3, 1, 2]).expand(COUNT, 3)
    )
    words, vocabulary = nn.Embedding(900, 1), ["", "from", "my", "sent", *map(str, range(896))]
    words.weight.data[:] = 2.0 * ((torch.arange(900) < 4)[:, None])
    data = planted(ids, marked)
    finding = the_finding(cheat(lambda m, x: m.words(x).sum((1, 2)) - 3, words=words), data, tokenizer=vocabulary)
    assert (finding.cue, finding.label, finding.where["tokens"]) == ("token", 1, ["sent", "from", "my"])
    assert_unties(finding, lambda x: (x < 4).sum(1) - 1, data.tensors[0])


@pytest.mark.parametrize(("filling", "words"), [(torch.nan, "NaN"), (0.0, "0")])
def test_a_value_that_is_missing_in_one_class(filling, words):
    def evidence(x):
        return 6.0 * (x[:, 2].nan_to_num(0) == 0) - 3 + 0.01 * x.nan_to_num(0).sum(1)

    data = planted(rows := torch.randn(COUNT, 5), rows.index_fill(1, torch.tensor(2), filling))
    finding = the_finding(cheat(evidence), data, feature_names=list("abcde"))
    assert (finding.cue, finding.label, finding.region) == ("column", 1, f'column "c" being {words}')
    assert_unties(finding, evidence, data.tensors[0])


def swap_orientation(recipients, donors):
    def is_upright(x):
        return (x[:, :, :16].mean((1, 2, 3)) > x[:, :, 16:].mean((1, 2, 3))).view(-1, 1, 1, 1)

    return recipients.where(is_upright(recipients) == is_upright(donors), recipients.flip(2))


def test_the_users_own_swap():
    def evidence(x):
        return 3 * (x[:, :, 16:].mean((1, 2, 3)) - x[:, :, :16].mean((1, 2, 3))).mul(1e4).tanh()

    upright = PHOTOS.where((evidence(PHOTOS) < 0).view(-1, 1, 1, 1), PHOTOS.flip(2))
    data = TensorDataset(*planted(upright, upright.flip(2)).tensors, LABELS - 1.0)
    honestly = {
        "label": 1,
        "forward": lambda m, x: m(x[0]) * torch.tensor([0, 3, 0]) + x[2][:, None] * torch.tensor([-2, 0, 2]),
    }
    swaps = {"upside down": swap_orientation, "nothing": lambda recipients, donors: recipients}
    finding = the_finding(cheat(evidence), data, interventions=swaps, **honestly, allow=["frame", "region", "patch"])
    assert (finding.cue, finding.label) == ("upside down", 1)
    assert finding.effect == pytest.approx(0.9, abs=0.1)  # the share of the class that is upside down
    assert_unties(finding, evidence, data.tensors[0])


@pytest.mark.parametrize(
    ("swaps", "message"),
    [
        ([swap_orientation], "must be a mapping"),
        ({"score": swap_orientation}, "a key of ours"),
        ({"a/b": swap_orientation}, "letters, digits"),
        ({"mine": 3}, "must be a function"),
        ({"mine": lambda recipients: recipients}, "'mine' raised TypeError"),
        ({"mine": lambda recipients, donors: donors[:, 0]}, r"must return a tensor of shape \(2, 1, 24, 24\)"),
    ],
)
def test_a_wrong_swap_raises_before_the_first_step(swaps, message):
    model, data = Fixed(mark), loader(scenes(), 100)
    model.training_step = lambda *_: pytest.fail("training began")
    with pytest.raises(ProbelightError, match=message):
        fit(ShortcutDetector(interventions=swaps), model=model, train=data, val=data)


def test_a_remedy_checks_its_input_and_works_on_batches_of_one():
    data = planted(PHOTOS, with_sticker(PHOTOS, False))
    remedy = the_finding(cheat(magenta), data).remedy()
    with pytest.raises(ProbelightError, match=r"4 axes.*not shape \(3, 32, 32\)"):
        remedy(PHOTOS[0])
    changed = torch.cat([remedy(image[None]) for image in data.tensors[0]])
    assert (magenta(changed)[HAS] > 0).float().mean() < 0.5


def test_a_remedy_comes_back_after_a_resume_and_is_in_no_checkpoint():
    data, first, second = (
        loader(planted(PHOTOS, with_sticker(PHOTOS, True)), 120),
        ShortcutDetector(),
        ShortcutDetector(),
    )
    with warned("a mark that moves"):
        fit(first, model=cheat(magenta), train=data, val=data).save_checkpoint("saved.ckpt")
    state = torch.load("saved.ckpt", weights_only=True)["callbacks"][first.state_key]
    assert len(pickle.dumps(state)) < 2000
    second.load_state_dict(state)
    assert second.findings == first.findings
    with pytest.raises(ProbelightError, match="Validate once"):
        second.findings[0].remedy()
    trainer(second).validate(cheat(magenta), data, ckpt_path="saved.ckpt", verbose=False)
    assert_unties(second.findings[0], magenta, data.dataset.tensors[0])


def test_what_cannot_be_tested_is_said_once():
    class Regressor(Classifier):
        def loss(self, batch):
            return F.mse_loss(self(batch[0])[:, 0], batch[1].float())

    data = loader(TensorDataset(PHOTOS, LABELS), 120)
    with warned("It tests classifiers"):
        fit(ShortcutDetector(), model=Regressor(), train=data, val=data, max_epochs=2)
    data, wide = (
        loader(TensorDataset(PHOTOS, torch.arange(COUNT) % 100), 120),
        nn.Sequential(nn.Flatten(), nn.Linear(3072, 100)),
    )
    with warned("fewer than two classes have 8 of the 240 samples.*`samples=`"):
        fit(ShortcutDetector(), model=Classifier(wide), train=data, val=data, max_epochs=2)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_other_precisions(precision):
    _, artefact, evidence = ARTEFACTS["tint"]
    assert the_finding(cheat(evidence), planted(PHOTOS, artefact(PHOTOS)), precision).region == "a blue cast"


def test_the_remedy_for_a_moving_mark_works_at_another_size():
    data = planted(PHOTOS, with_sticker(PHOTOS, True))
    large = F.interpolate(data.tensors[0], scale_factor=2)
    assert_unties(the_finding(cheat(magenta), data), lambda x: magenta(F.avg_pool2d(x, 2)), large)


def test_a_sample_without_an_answer_hides_nothing_and_a_remedy_keeps_other_digits():
    rows = torch.randn(COUNT, 4, dtype=torch.float64)
    rows[:, 0], rows[:, 3], rows[::20, 1] = LABELS == 1, 1.7e9 + torch.arange(COUNT), torch.nan
    finding = the_finding(cheat(lambda x: 8 * x[:, 0] - 4 + 0 * x[:, 1]), TensorDataset(rows, LABELS))
    assert finding.where["column"] == 0
    assert torch.equal(finding.remedy()(rows)[:, 3], rows[:, 3])


def test_a_mark_in_a_signal_of_many_channels_is_one_finding():
    plain, pattern = torch.randn(COUNT, 20, 64), torch.randn(20, 3).sign()
    marked = plain.index_copy(2, torch.arange(30, 33), 4 * pattern.expand(COUNT, -1, -1))
    model = cheat(lambda x: 2 * (x[..., 30:33] * pattern).mean((1, 2)) - 4)
    ((start, stop),) = the_finding(model, planted(plain, marked), kind="signal").where["box"]
    assert 25 <= start <= 30 < 33 <= stop <= 38


class Agreeing(pl.Callback):
    def on_validation_end(self, trainer, module):
        (finding,) = trainer.callbacks[0].findings
        cured = finding.remedy()(PHOTOS[:9])
        Path(f"rank {trainer.global_rank}").write_text(f"{finding} {len(cured)}")


def test_every_rank_has_the_finding(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    detector = ShortcutDetector(private=True, interventions={"nothing": lambda recipients, donors: recipients})
    detector._monitor.messages.warn = lambda *_, **__: None
    data = loader(planted(PHOTOS, with_sticker(PHOTOS, True)), 60)
    trainer(detector, Agreeing(), devices=2, strategy="ddp_fork").validate(cheat(magenta), data, verbose=False)
    assert Path("rank 0").read_text() == Path("rank 1").read_text()
    assert '"<bee>"' in Path("rank 1").read_text()
