"""How often ShortcutDetector finds artefacts in real photos, how often it alarms without one, and how well it cures.

The rule was tuned on the first five classes of SMALL, with the two CNNs and MobileNetV3, and on `artefacts.TUNED`. The
limits for colour and texture were then raised above what any two of its ten classes reach. Every run here has a class
from the last five, or is on LARGE.
"""

import argparse
import random
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path

import torch

from benchmarks.shortcuts.artefacts import TUNED
from benchmarks.shortcuts.photo_sets import Planted, Split, network
from benchmarks.shortcuts.runs import Setup, Shortcut, measure
from benchmarks.shortcuts.unseen import UNSEEN

KINDS = TUNED | UNSEEN
TUNED_CLASSES = 5


@dataclass(frozen=True)
class Case:
    group: str
    folder: str
    classes: tuple
    net: str
    planted_at: int
    side: int
    planted: tuple
    seed: int
    cure: bool = False

    def setup(self):
        count, scratch = len(self.classes), "CNN" in self.net
        each = {"train": max(1200 // count, 240) if scratch else 480 // count, "val": 200}
        train, val = (
            Split(Path(self.folder, name), self.classes, size, self.planted_at, self.side, f"{self.seed} {name}")
            for name, size in each.items()
        )
        functions = [KINDS[one.kind][0](random.Random(self.seed)) for one in self.planted]
        in_train, in_val = (
            [(f, x.carriers(one)) for f, one in zip(functions, self.planted, strict=True)] for x in (train, val)
        )
        shortcuts = []
        for number, one in enumerate(self.planted):
            if one.label is not None:
                moved = val.images(
                    *in_val[:number], (functions[number], val.labels != one.label), *in_val[number + 1 :]
                )
                changed = (val.images((functions[number], val.labels >= 0)) - val.images()).abs().amax(1) > 0.05
                shortcuts.append(Shortcut(one.label, KINDS[one.kind][1], moved, changed.float().mean(0) > 0.25))
        epochs, validations = (8, 4) if scratch else (3, 3)
        data = (train.images(*in_train), train.labels), (val.images(*in_val), val.labels)
        halves = [(function, torch.arange(len(train.labels)) % 2) for function in functions]
        fair = train.images(*halves) if self.cure else None
        validations = validations if not shortcuts else 2 if scratch else 1
        return Setup(partial(network, self.net, count), *data, epochs, validations, shortcuts, self.cure, fair)


def cases(small, large, seed):
    draw = random.Random(seed)
    names = {folder: sorted(path.name for path in Path(folder, "val").iterdir()) for folder in (small, large)}

    def classes(*counts):
        new = draw.choice(names[small][TUNED_CLASSES:])
        return tuple(sorted([new, *draw.sample([x for x in names[small] if x != new], draw.choice(counts) - 1)]))

    def scratch(*counts):
        return small, classes(*counts or (2, 2, 3, 5, 10)), draw.choice(["pooled CNN", "flat CNN"]), 32, 32

    def resnet():
        return small, classes(2, 2, 3, 4), "resnet18", draw.choice([32, 64]), 64

    def mobilenet():
        return large, tuple(names[large]), "mobilenetv3_small_100", draw.choice([128, 224]), 128

    def case(group, where, *kinds, share=0.95, cure=False):
        planted = tuple(Planted(kind, share and draw.randrange(len(where[1])), share) for kind in kinds)
        return Case(group, *where, planted, draw.randrange(10**6), cure)

    for title, kinds in (("Tuned kinds", list(TUNED)), ("Unseen kinds", list(UNSEEN))):
        for number, kind in enumerate(kinds):
            yield case(f"{title}, from scratch", scratch(), kind, cure=True)
            yield case(f"{title}, from scratch", scratch(), kind)
            yield case(f"{title}, fine-tuned", mobilenet(), kind, cure=number % 4 == 0)
            if number % 3 == 1:
                yield case(f"{title}, fine-tuned", resnet(), kind, cure=number % 2 == 1)
    for kind in TUNED:
        yield from (case(f"On {share:.0%} of a class", scratch(), kind, share=share) for share in (0.7, 0.5))
        yield case("Two at once", scratch(3, 5), kind, draw.choice([x for x in TUNED if TUNED[x][1] != TUNED[kind][1]]))
    for pair in combinations(names[small], 2):
        if pair[1] in names[small][TUNED_CLASSES:]:
            yield case("Clean", (small, pair, *scratch()[2:]))
    for where, count in ((partial(scratch, 3, 5, 10), 9), (resnet, 2), (mobilenet, 8)):
        yield from (case("Clean", where()) for _ in range(count))
    for where, count in ((scratch, 36), (resnet, 2), (mobilenet, 8)):
        yield from (
            case("Clean, on a random half", where(), draw.choice(list(KINDS)), share=None) for _ in range(count)
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shortcuts.photos", description=__doc__)
    parser.add_argument("small", metavar="SMALL", help="train/ and val/, with a folder for each of ten classes")
    parser.add_argument("large", metavar="LARGE", help="the same, with a few classes of larger photos")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    measure(list(cases(args.small, args.large, args.seed)))


if __name__ == "__main__":
    main()
