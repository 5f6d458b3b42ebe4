"""The keyword arguments that every callback takes. `ProbingCallback` has their defaults."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from probelight.callbacks.naming import ClassNames
from probelight.engine.call import Forward
from probelight.engine.layout import Kind


class SharedOptions(TypedDict, total=False):
    """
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
