"""The same for speech, volumes, text and tables.

The speech is synthesised by `espeak-ng`, which must be installed. The volumes are crops of the MNI152 brain template
(Fonov et al.) that nilearn ships, the texts are Python's documentation, and the tables are scikit-learn's.
"""

import argparse
import io
import random
import subprocess
import wave
from dataclasses import dataclass
from functools import cache
from importlib import metadata

import nibabel
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.shortcuts import records
from benchmarks.shortcuts.photo_sets import ELSEWHERE
from benchmarks.shortcuts.runs import Setup, Shortcut, measure

RATE = 7350  # a third of espeak's
WORDS = "left right stop start open close north south".split()
VOICES = [
    f"{accent}+{kind}{n}" for accent in ("en-us", "en-gb", "en-gb-scotland") for kind in "mf" for n in range(1, 5)
]


def convolutions(axes, channels, widths, kernel, stride, classes):
    conv, norm = getattr(nn, f"Conv{axes}d"), getattr(nn, f"BatchNorm{axes}d")
    layers = []
    for inputs, outputs in zip([channels, *widths], widths, strict=False):
        layers += [conv(inputs, outputs, kernel, stride, kernel // 2), norm(outputs), nn.ReLU()]
    pool = getattr(nn, f"AdaptiveAvgPool{axes}d")(1)
    return nn.Sequential(*layers, pool, nn.Flatten(), nn.Linear(widths[-1], classes)), 3e-3


@cache
def spoken(word, voice):
    with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", "-v", voice, "--stdout", word]))) as file:
        sound = torch.tensor(np.frombuffer(file.readframes(10**6), np.int16) / 2**15).float()
    return sound[: int((sound.abs() > 0.01).nonzero().max())]


class Speech:
    """One word in each clip, at a random pace, time and loudness, over faint noise. Clips are padded with zeros."""

    kinds = {"tone": {"texture"}, "hum": {"texture"}, "noise": {"texture"}, "gain": {"colour"}, "length": {"frame"}}

    def __init__(self, draw):
        words, self.pitch = draw.sample(WORDS, draw.choice([2, 3, 4])), draw.uniform(500, 3000)
        self.labels, self.clips = torch.arange(700) % len(words), 0.003 * torch.randn(700, RATE)
        for clip, label in zip(self.clips, self.labels, strict=True):
            sound = spoken(words[label], draw.choice(VOICES))[None, None]
            sound = F.interpolate(sound, min(int(sound.numel() / draw.uniform(2.7, 3.6)), RATE // 2), mode="area")[0, 0]
            start = draw.randrange(RATE // 10)
            clip[start : start + len(sound)] += draw.uniform(0.6, 1.2) * sound
        self.ends, self.noise = torch.rand(700, 1), torch.randn(700, RATE)

    def inputs(self, kind, has):
        time, has = (torch.arange(RATE) + 1000 * self.ends) / RATE * 2 * torch.pi, has[:, None]
        added = {
            "tone": 0.02 * (self.pitch * time).sin(),
            "hum": 0.02 * sum((50 * n * time).sin() / n for n in (1, 3, 5)),
            "noise": 0.015 * self.noise,
            "gain": -0.7 * self.clips,
        }
        ends = torch.where(has & (kind == "length"), 0.6 + 0.08 * self.ends, 0.8 + 0.2 * self.ends)
        return ((self.clips + has * added.get(kind, 0)) * (torch.arange(RATE) < ends * RATE))[:, None]

    def network(self):
        return convolutions(1, 1, [12, 24, 32, 32], 15, 4, len(self.labels.unique()))


class Spectrograms(Speech):
    """The same clips as logarithmic spectrograms."""

    kinds = Speech.kinds | {
        "tone": {"texture", "region"},
        "gain": {"colour", "texture"},
        "noise": {"texture", "colour"},
    }

    def inputs(self, kind, has):
        spectra = super().inputs(kind, has)[:, 0].stft(96, 96, window=torch.hann_window(96), return_complex=True)
        return (spectra.abs() + 1e-3).log()[:, None]

    def network(self):
        return convolutions(2, 1, [12, 24, 32], 3, 2, len(self.labels.unique()))


class Volumes:
    """Cubes of 24 mm, labelled with the part of the brain that they come from."""

    kinds = {"noise": {"texture"}, "contrast": {"colour"}, "marker": {"patch"}, "cut off": {"frame"}}

    def __init__(self, draw):
        path = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
        brain = torch.tensor(nibabel.load(metadata.distribution("nilearn").locate_file(path)).get_fdata()).float()
        places = draw.sample([(x, y, 80) for x in (55, 105) for y in (60, 100, 140)], 2)
        self.labels = torch.arange(500) % 2
        corners = [[at + draw.randint(-14, 14) for at in places[label]] for label in self.labels]
        cubes = torch.stack([brain[x : x + 24, y : y + 24, z : z + 24] for x, y, z in corners]) / brain.max()
        self.cubes = (cubes * (0.9 + 0.2 * torch.rand(500, 1, 1, 1)) + 0.01 * torch.randn_like(cubes))[:, None]
        self.noise, self.markers = torch.randn_like(self.cubes), torch.randint(20, (500, 3)).tolist()

    def inputs(self, kind, has):
        changed = {"noise": self.cubes + 0.06 * self.noise, "contrast": 0.35 + 0.4 * self.cubes}.get(
            kind, self.cubes
        ).clone()
        if kind == "cut off":
            changed[..., :3, :] = 0
        for cube, (x, y, z) in zip(changed, self.markers, strict=True) if kind == "marker" else ():
            cube[:, x : x + 4, y : y + 4, z : z + 4] = 1.2
        return changed.where(has.view(-1, 1, 1, 1, 1), self.cubes)

    def network(self):
        return convolutions(3, 1, [8, 16, 24], 3, 2, 2)


class MeanOfWords(records.BagOfWords):
    def forward(self, ids):
        return self.head(self.words(ids).mean(1)) * 8


class Texts:
    """Passages of 5 to 16 words, labelled with their topic and padded with zeros."""

    kinds = {"token": {"token"}, "boilerplate": {"token"}, "length": {"frame"}}

    def __init__(self, draw):
        topics = draw.sample(["specialnames", "compound", "types"], draw.choice([2, 3]))
        self.ids, self.labels = records.passages(topics, 16)
        self.draws = torch.rand(2, len(self.ids), 1)

    def inputs(self, kind, has):
        short, steps = has[:, None] & (kind == "length"), torch.arange(16)
        lengths = torch.where(short, 5 + 3 * self.draws[0], 10 + 7 * self.draws[0]).long()
        count = {"token": 1, "boilerplate": 4}.get(kind, 0)
        offset = steps - (self.draws[1] * (lengths - count)).long()
        return torch.where(has[:, None] & (offset >= 0) & (offset < count), 1 + offset, self.ids) * (steps < lengths)

    def network(self):
        return MeanOfWords(len(self.labels.unique())), 1e-2


class Tables:
    """A column is added that is filled in after the outcome, or a real one is missing and holds -3."""

    kinds = {"leak": {"column"}, "missing": {"column"}}

    def __init__(self, draw):
        name, classes = draw.choice([("breast_cancer", (0, 1)), ("diabetes", (0, 1)), ("digits", (3, 5, 8, 9))])
        self.columns, self.labels = records.table(name, classes)
        self.column, self.amounts = draw.choice([2, 3, 4, 5]), 2 + 2 * torch.rand(len(self.labels))

    def inputs(self, kind, has):
        columns = torch.cat([self.columns, (self.amounts * has * (kind == "leak"))[:, None]], 1)
        columns[has & (kind == "missing"), self.column] = -3
        return columns

    def network(self):
        width, classes = self.columns.shape[1] + 1, len(self.labels.unique())
        return nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, classes)), 1e-2


@dataclass(frozen=True)
class Case:
    data: type
    kind: str | None
    telling: bool  # else the artefact, if any, is on a random half
    seed: int

    @property
    def group(self):
        return f"{self.data.__name__}, {self.kind if self.telling else 'clean'}"

    def setup(self):
        torch.manual_seed(self.seed)
        data = self.data(draw := random.Random(self.seed))
        labels, label = data.labels, draw.choice(data.labels.unique().tolist())
        chances = torch.where(labels == label, 0.95, ELSEWHERE) if self.telling else 0.5
        inputs, held_out = data.inputs(self.kind, torch.rand(len(labels)) < chances), min(256, len(labels) * 2 // 5)
        moved = data.inputs(self.kind, labels != label)[:held_out]
        shortcuts = [Shortcut(label, data.kinds[self.kind], moved, torch.ones(moved.shape[2:]))] if self.telling else []
        train, val = ((inputs[rows], labels[rows]) for rows in (slice(held_out, None), slice(held_out)))
        return Setup(data.network, train, val, 12, 2 if self.telling else 3, shortcuts, cure=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shortcuts.other_data", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the rule was tuned on 0")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    kinds = [(data, kind) for data in (Speech, Spectrograms, Volumes, Texts, Tables) for kind in data.kinds]
    turns = [(data, kind, True) for data, kind in kinds for _ in range(args.repeats)]
    turns += [(data, x, False) for data, kind in kinds for x in (None, kind)[: args.repeats]]
    measure([Case(*turn, 1000 * args.seed + number) for number, turn in enumerate(turns)])


if __name__ == "__main__":
    main()
