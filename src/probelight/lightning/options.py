"""The keyword arguments that every callback takes."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, TypeVar

from probelight.core.config import ClassNames, Config, Forward, Target
from probelight.core.layout import Kind
from probelight.core.messages import unknown


class SharedOptions(TypedDict, total=False):
    """The options of all three callbacks. `Config` has their defaults.

    Args:
        forward: a function (module, batch) -> output. By default the model is called as your own step calls it.
        input: which of several inputs to explain, by name or position.
        output: which of several outputs holds the scores.
        label: which field of the batch holds the labels.
        task: "multiclass", "binary", "multilabel", "regression" or "segmentation", where the labels leave it open.
        kind: "image", "volume", "signal" or "table", where the input's shape leaves it open.
        class_names: by default the data set's `classes` or the model's `id2label`.
        feature_names: of a table's columns. By default the data set's `feature_names`.
        tokenizer: turns ids into tokens. By default the `tokenizer` of the data set, the collator or the module.
        mean: with `std`, the normalisation to undo in pictures. By default that of a `Normalize` in the data set.
        std: see `mean`.
        every_n_validations: the first always runs.
        time_budget: a fraction of the training time. Runs are skipped to stay inside it.
        chunk_size: samples in one pass. By default as many as fit the memory.
        private: write aggregate numbers only: no samples, maps or words from them.
        sharded: run under `ModelParallelStrategy`, where a failure on one rank cannot be contained.
        on_error: "warn" goes on training after a fault, and "raise" stops with its traceback.
        name: the prefix of every logged key.
        seed: for the choice of samples and for every random draw.
    """

    forward: Forward | None
    input: str | int | None
    output: str | int | None
    label: str | int | None
    task: str | None
    kind: Kind | None
    class_names: ClassNames | None
    feature_names: Sequence[str] | None
    tokenizer: Any
    mean: Sequence[float] | float | None
    std: Sequence[float] | float | None
    every_n_validations: int
    time_budget: float | None
    chunk_size: int | None
    private: bool
    sharded: bool
    on_error: Literal["warn", "raise"]
    name: str
    seed: int


Shell = TypeVar("Shell", bound=type)


def with_shared_options(callback: Shell) -> Shell:
    """Spells `**options` out in a callback's signature and docstring, for `help` and `LightningCLI`."""
    constructor, defaults = vars(callback)["__init__"], Config()
    *own, _ = inspect.signature(constructor).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(defaults, name), annotation=annotation)
        for name, annotation in SharedOptions.__annotations__.items()
    ]
    constructor.__signature__ = inspect.signature(constructor).replace(parameters=[*own, *shared])
    if callback.__doc__:  # `python -OO` drops docstrings
        arguments, mark, attributes = inspect.cleandoc(callback.__doc__).partition("\n\nAttributes:")
        callback.__doc__ = arguments + str(inspect.getdoc(SharedOptions)).partition("Args:")[2] + mark + attributes
    return callback


def config_from(options: SharedOptions, target: Target = "auto") -> Config:
    """The checked options. As in any call, a mistyped name is a TypeError."""
    for name in options.keys() - SharedOptions.__annotations__.keys():
        raise TypeError(str(unknown("argument", name, SharedOptions.__annotations__)))
    return Config(target, **options)
