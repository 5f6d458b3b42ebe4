"""Finding class names, feature names, the tokenizer and the normalisation among the user's objects."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from probelight.core.config import Config
from probelight.core.messages import ArgumentError
from probelight.core.results.naming import Naming, Normalisation
from probelight.data.class_names import Classes, by_class, found_class_names
from probelight.inspection import names

MOST_OBJECTS = 2000


def given_naming(config: Config) -> Naming:
    """The names and the normalisation that the user's options give."""
    class_names, feature_names, tokenizer = config.class_names, config.feature_names, config.tokenizer
    mean, std = config.mean, config.std
    for option, given in (("class_names", class_names), ("feature_names", feature_names)):
        if isinstance(given, str):
            raise ArgumentError(f"`{option}` must be a list of names, not the single string {given!r}.")
    if (mean is None) != (std is None):
        raise ArgumentError("Pass both `mean` and `std`, or neither.")
    if tokenizer is not None and _token_reader(tokenizer) is None:
        raise ArgumentError("`tokenizer` must have `decode`, or be a list of tokens or a function from ids to tokens.")
    return Naming(
        by_class(class_names),
        None if feature_names is None else [str(name) for name in feature_names],
        _token_reader(tokenizer),
        None if mean is None else Normalisation(_floats(mean), _floats(std), given=True),
    )


def completed_naming(given: Naming, loader: Any, module: nn.Module, datamodule: Any, classes: Classes | None) -> Naming:
    """Fills in what the user did not give, from the loader's data set, then from the model."""
    roots = [getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)]
    owners = [*_objects_within(roots), *_objects_within([module]), *_objects_within([datamodule])]

    def attribute(*wanted: str) -> Any:
        found = (getattr(owner, name, None) for owner in owners for name in wanted)
        return next((value for value in found if hasattr(value, "__len__") and not isinstance(value, str)), None)

    features = attribute(*names.FEATURE_ATTRIBUTES) if given.features is None else given.features
    normalizers = (owner for owner in owners if names.is_normalize_transform(owner))
    normalizer = next((owner for owner in normalizers if hasattr(owner, "mean") and hasattr(owner, "std")), None)
    tokenizers: list[Any] = [getattr(owner, names.TOKENIZER_ATTRIBUTE, None) for owner in owners]
    return Naming(
        given.classes or (found_class_names(classes, roots[0], module, datamodule) if classes else {}),
        None if features is None else [str(name) for name in features],
        given.tokens or next((_token_reader(x) for x in tokenizers if hasattr(x, "decode")), None),
        given.normalisation or (normalizer and Normalisation(_floats(normalizer.mean), _floats(normalizer.std))),
    )


def _objects_within(roots: list[Any]) -> Iterator[Any]:
    """Data sets, modules, transforms and configurations, the nearest first."""
    pending, seen = deque(roots), set[int]()
    while pending and len(seen) < MOST_OBJECTS:
        owner = pending.popleft()
        if id(owner) in seen or not hasattr(owner, "__dict__"):
            continue
        seen.add(id(owner))
        yield owner
        for name, value in vars(owner).items():
            members = (
                list(value.values()) if name == "_modules" else value if isinstance(value, list | tuple) else [value]
            )
            pending.extend(x for x in members[:64] if callable(x) or isinstance(x, Dataset) or name == "config")


def _token_reader(tokenizer: Any) -> Any:
    if hasattr(tokenizer, "decode"):
        return partial(_decode_each, tokenizer)
    if isinstance(tokenizer, list | tuple):
        return partial(_look_up, tokenizer)
    return tokenizer if callable(tokenizer) else None


def _decode_each(tokenizer: Any, ids: list[int]) -> list[str]:
    return [tokenizer.decode([number]) for number in ids]


def _look_up(vocabulary: Sequence[str], ids: list[int]) -> list[str]:
    return [vocabulary[number] for number in ids]


def _floats(values: Any) -> list[float]:
    return torch.as_tensor(values, dtype=torch.float32).flatten().tolist()
