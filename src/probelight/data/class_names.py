"""Class names from the data set or the model, where they can be shown to fit the labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from probelight.core.outcome import NO_LABEL
from probelight.data.selection import stored_classes
from probelight.inspection import names


@dataclass(frozen=True)
class Classes:
    """What a run knows about the classes."""

    count: int | None
    head: nn.Module  # the layer that gives their scores
    labels: Tensor | None  # of the samples at `index` in the data set
    index: Sequence[int] | None
    relabelled: bool  # the step changes the batch's labels


def found_class_names(classes: Classes, dataset: Any, model: nn.Module, datamodule: Any) -> dict[int, str]:
    """The first names that fit: the data set's, those of a module around the head, or the data module's."""
    holders = [part for part in model.modules() if any(inner is classes.head for inner in part.modules())]
    owners = [owner for part in holders for owner in (part, getattr(part, "config", None))]
    owners += [] if classes.relabelled or _changes_labels(dataset) else [datamodule]
    fitting = (own for owner in owners if (own := _names_on(owner)) and classes.count in (None, len(own)))
    return _of_dataset(classes, dataset) or next(fitting, {})


def _of_dataset(classes: Classes, dataset: Any) -> dict[int, str]:
    own = _names_on(dataset) or _names_on(_unwrapped(dataset))
    unchanged = not classes.relabelled and not _changes_labels(dataset)
    stored = stored_classes(dataset) if own and classes.index is not None else None
    if stored is None or classes.labels is None or stored.dtype.kind not in "iu":
        return own if unchanged and classes.count in (None, len(own)) else {}
    pairs = zip(classes.labels.tolist(), stored[list(classes.index or ())].tolist(), strict=True)
    shown = {(label, listed) for label, listed in pairs if label != NO_LABEL}
    if unchanged and all(label == listed for label, listed in shown):
        return own
    # A label that always stands for one listed class takes that class's name.
    times = Counter(label for label, _ in shown)
    one_to_one = max(times.values(), default=0) == 1 and len({listed for _, listed in shown}) == len(shown)
    complete = len(shown) == len(np.unique(stored))
    return {label: own[listed] for label, listed in shown if listed in own} if one_to_one and complete else {}


def _unwrapped(dataset: Any) -> Any:
    """The data set behind torch's own subsets and concatenations, which leave the labels as they are."""
    while type(dataset) in (Subset, ConcatDataset) and not _names_on(dataset):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else list(map(_unwrapped, dataset.datasets))
        dataset = parts[0] if all(_names_on(part) == _names_on(parts[0]) for part in parts) else None
    return dataset


def _changes_labels(dataset: Any) -> bool:
    return getattr(_unwrapped(dataset), names.LABEL_TRANSFORM_ATTRIBUTE, None) is not None


def _names_on(owner: Any) -> dict[int, str]:
    found = (getattr(owner, name, None) for name in names.CLASS_ATTRIBUTES)
    return by_class(next((x for x in found if hasattr(x, "__len__") and not isinstance(x, str)), None))


def by_class(given: Any) -> dict[int, str]:
    """From a list of names, or a mapping between numbers and names."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        if all(isinstance(number, int) for number in given.values()):
            return {number: str(name) for name, number in given.items()}  # such as `class_to_idx`
        return {int(number): str(name) for number, name in given.items()}
    # torchvision's ImageNet gives each class a tuple of synonyms.
    return {number: str(name[0] if isinstance(name, tuple) else name) for number, name in enumerate(given)}
