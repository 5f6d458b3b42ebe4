"""Each cue's swap against a reference, and its sign on data whose artefact is known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from probelight.shortcuts.cues.colour import swap_colours
from probelight.shortcuts.cues.cue import Sign
from probelight.shortcuts.cues.length import swap_lengths
from probelight.shortcuts.cues.sound import Floor, swap_gains
from probelight.shortcuts.cues.templates import Template, boxes_at, cut_out
from probelight.shortcuts.cues.texture import swap_textures
from probelight.shortcuts.cues.values import TokenSwap
from probelight.shortcuts.separation import separations
from tests.support.photos import photo_crops

PHOTOS = photo_crops(12, 48)[0]


def test_a_colour_swap_gives_the_donors_mean_and_covariance():
    recipients, donors = 0.2 * PHOTOS[:6] + 0.4, 0.1 * PHOTOS[6:].flip(1) + 0.5
    donors[0, :, 0, :2] = torch.tensor([-9.0, 9])  # so that nothing is clipped
    for changed, donor in zip(swap_colours(recipients, donors).flatten(2)[1:], donors.flatten(2)[1:], strict=True):
        assert_close(changed.mean(1), donor.mean(1))
        assert np.cov(changed) == pytest.approx(np.cov(donor), rel=0.05, abs=1e-5)


def test_a_grey_donor_takes_the_colour_out_and_leaves_the_picture():
    changed = swap_colours(PHOTOS[:6], PHOTOS[6:].mean(1, keepdim=True).expand(-1, 3, -1, -1))
    assert changed.std(1).max() < 0.02
    for after, before in zip(changed.mean(1), PHOTOS.mean(1), strict=False):
        assert np.corrcoef(after.flatten(), before.flatten())[0, 1] > 0.95


def test_a_texture_swap_moves_noise_and_leaves_the_picture():
    def noise_in(images):
        return float(images.diff(2, -1).diff(2, -2).abs().median())

    smooth = F.interpolate(F.avg_pool2d(PHOTOS, 4), 48, mode="bicubic")
    noisy = smooth + 0.03 * torch.randn_like(smooth)
    assert noise_in(swap_textures(smooth, noisy.roll(1, 0))) == pytest.approx(noise_in(noisy), rel=0.3)
    cleaned = swap_textures(noisy, smooth.roll(1, 0))
    assert noise_in(cleaned) < noise_in(noisy) / 10
    assert (cleaned - smooth).abs().mean() < (smooth.roll(1, 0) - smooth).abs().mean() / 10


def test_a_floor_swap_moves_a_tone_and_leaves_the_sound():
    def size_at(signals, frequency, steps):
        return float((signals[..., steps] * (2j * torch.pi * frequency * time[steps]).exp()).mean(-1).abs().mean() * 2)

    time, quiet, loud = torch.arange(4096.0), slice(2048, 4000), slice(600, 1400)
    word = (2 * torch.pi * 0.05 * time).sin() * ((time > 500) & (time < 1500))
    plain = word + 0.002 * torch.randn(4, 1, 4096)
    humming = plain.roll(1, 0) + 0.05 * (2 * torch.pi * 0.3 * time).sin()
    given, taken = Floor(of_waveforms=True).swap(plain, humming), Floor(of_waveforms=True).swap(humming, plain)
    assert size_at(given, 0.3, quiet) == pytest.approx(0.05, rel=0.1)
    assert size_at(taken, 0.3, quiet) < 0.002
    assert [size_at(x, 0.05, loud) for x in (given, taken)] == pytest.approx([1, 1], rel=0.02)


def test_a_gain_swap_leaves_the_padding():
    signals = F.pad(torch.randn(2, 1, 300), (0, 100))
    changed = swap_gains(signals, 0.1 * signals.flip(0))
    assert not changed[..., 300:].any()
    assert_close(changed[..., :300].std(2), 0.1 * signals.flip(0)[..., :300].std(2))


def test_a_length_swap_cuts_or_repeats_between_the_special_tokens():
    texts = torch.tensor([[101, 5, 6, 102, 0, 0, 0, 0, 0], [101, 11, 12, 13, 14, 15, 102, 0, 0]])[:, None]
    assert swap_lengths(texts, texts.flip(0))[:, 0].tolist() == [
        [101, 5, 6, 5, 6, 5, 102, 0, 0],
        [101, 11, 12, 102, 0, 0, 0, 0, 0],
    ]


def test_a_token_swap_moves_a_phrase_and_keeps_each_length():
    texts = torch.tensor([[101, 5, 6, 7, 102, 0, 0, 0, 0], [101, 11, 12, 13, 14, 1, 2, 15, 102]])[:, None]
    assert TokenSwap((1, 2))(texts, texts.flip(0))[:, 0].tolist() == [
        [101, 5, 1, 2, 102, 0, 0, 0, 0],
        [101, 11, 12, 13, 14, 11, 12, 15, 102],
    ]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), min_size=1, max_size=3))
def test_a_template_is_matched_as_by_trying_every_place(axes):
    size, grid = tuple(side for side, _ in axes), tuple(side + room for side, room in axes)
    features, pattern, weights = torch.randn(3, 4, *grid), torch.randn(4, *size), torch.rand(2, *size)
    distances, corners = Template(pattern, weights).best_in(features)
    each = weights.repeat_interleave(2, 0) / weights.sum()
    for sample, distance, corner, box in zip(features, distances, corners, boxes_at(corners, size, grid), strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(sample, pattern.shape)[0]
        tried = ((windows - pattern.numpy()) ** 2 * each.numpy()).sum(tuple(range(-pattern.ndim, 0)))
        assert [float(distance), tried[tuple(corner)]] == pytest.approx([tried.min()] * 2, abs=1e-4)
        assert_close(cut_out(sample[None], corner[None], size).flatten(), sample[box.expand_as(sample)])


def test_a_separation_counts_the_carriers_and_is_weakened_by_others_and_by_a_blind_part():
    classes = torch.arange(200) % 4
    has = (classes == 2) & (torch.arange(200) < 160)
    values = (has + 0.01 * torch.rand(200))[:, None]

    def best(values, parts=None):
        return separations([Sign(["it"], values, parts)], classes, range(4), 0.72)[0]

    found = best(values)
    assert (found.sides.label, sorted(found.sides.carriers.tolist())) == (2, has.nonzero().flatten().tolist())
    assert found.strength == pytest.approx(0.738 - 3 * 0.5 / 150, abs=1e-3)  # Wilson's bound for 40 of 50
    assert best(values + 2 * (torch.arange(200) % 20 == 1)[:, None]).strength == pytest.approx(0.528, abs=1e-3)
    assert best(values, torch.stack([values, values], 2)).strength == found.strength
    assert best(values, torch.stack([values, torch.zeros_like(values)], 2)).strength == 0
