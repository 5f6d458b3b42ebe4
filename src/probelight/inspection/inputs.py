"""Which input is explained, and how a changed version of it gets into the model."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.batch import Batch, is_image_list
from probelight.core.layout import Layout
from probelight.core.messages import NotApplicableError, ProbelightError, unknown
from probelight.core.trees import Path
from probelight.inspection import names
from probelight.inspection.call import Call


@dataclass(frozen=True)
class Feed:
    """The explained input, and how to run the model on another version of it. This one is a floating-point argument."""

    path: Path

    @property
    def paths(self) -> tuple[Path, ...]:
        """All the arguments that it is made of."""
        return (self.path,)

    def name(self, call: Call) -> str:
        return str(call.names_of(self.path)[0])

    def layout(self) -> Layout | None:
        """Its layout, unless a trace must show that."""
        return None

    def column_names(self, given: Sequence[str] | None) -> Sequence[str] | None:
        """The names of a table's columns, from the user's."""
        return given

    def given(self, call: Call) -> Any:
        """The input as the model gets it."""
        return call.arguments.fields[self.path]

    def read(self, call: Call) -> Tensor:
        """The tensor that attributions are about, for every sample of `call`."""
        return self.convert(call, self.given(call))

    def others(self, call: Call) -> Batch:
        """The arguments without this input, which `run` replaces, so that no chunk need copy it."""
        return call.arguments.replace(self.path, torch.empty(call.size, 0))

    def beside(self, call: Call, explained: Tensor) -> Call:
        """The call with this input replaced, for another feed to run."""
        size = len(explained)
        return replace(call, function=lambda tree: self.run(replace(call, arguments=Batch.of(tree, size)), explained))

    def convert(self, call: Call, given: Tensor) -> Tensor:
        """Brings a tensor in the user's form, such as a baseline, into the form that is explained."""
        return given

    def run(self, call: Call, explained: Tensor) -> Any:
        return call.function(call.arguments.replace(self.path, explained).tree)

    def mask(self, call: Call) -> Tensor | None:
        """Which positions are not padding."""
        return None


@dataclass(frozen=True)
class ImageList(Feed):
    """A list of images. Those of one call have one size."""

    def read(self, call: Call) -> Tensor:
        return torch.stack(list(self.given(call)))

    def run(self, call: Call, explained: Tensor) -> Any:
        return call.function(call.arguments.replace(self.path, [image.clone() for image in explained]).tree)

    def mask(self, call: Call) -> Tensor:
        images = self.read(call)
        return torch.ones_like(images[:, 0], dtype=torch.bool)  # it is padded along with the maps


@dataclass(frozen=True)
class Pixels(Feed):
    """Integers that the model scales itself. They are explained as floats, per grey level."""

    dtype: torch.dtype
    divisor: float  # 255 for a model that scales integers but leaves floats alone

    def convert(self, call: Call, given: Tensor) -> Tensor:
        return given.to(self.dtype)

    def run(self, call: Call, explained: Tensor) -> Any:
        return super().run(call, explained / self.divisor)


@dataclass(frozen=True)
class Tokens(Feed):
    """Token ids, explained at the output of their embedding. A sample's several texts, such as choices, are one."""

    embedding: str
    time_major: bool  # the model transposes the ids before it embeds them

    def layout(self) -> Layout:
        return Layout("text", 2)

    def given(self, call: Call) -> Any:
        return super().given(call).flatten(1)

    def others(self, call: Call) -> Batch:
        return call.arguments

    def convert(self, call: Call, given: Tensor) -> Tensor:
        if given.is_floating_point():
            return given
        with torch.no_grad():
            vectors: Tensor = call.module.get_submodule(self.embedding)(given)
        return vectors.detach()  # a hook may ask for their gradient, as under gradient checkpointing

    def run(self, call: Call, explained: Tensor) -> Any:
        ids = super().given(call).flatten(0, -2)
        explained = explained.reshape(*ids.shape, -1)

        def swap(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
            if args and _is_ids(args[0], ids.T if self.time_major else ids):
                return explained.transpose(0, 1).contiguous() if self.time_major else explained
            return output  # the embedding is shared with another input

        with call.module.get_submodule(self.embedding).register_forward_hook(swap, prepend=True):
            return call.function(call.arguments.tree)

    def mask(self, call: Call) -> Tensor | None:
        ids = super().given(call)
        for batch in (call.arguments, call.batch):
            for path, tensor in batch.tensors.items():
                if path[-1:] == (names.PADDING_MASK,) and tensor.shape == ids.shape:
                    return tensor.bool().flatten(1)
        padding: Any = call.module.get_submodule(self.embedding).padding_idx
        return None if padding is None else torch.ne(ids, padding).flatten(1)


def choose_feed(call: Call, wanted: Hashable | None) -> Feed:
    """Chooses the input named `wanted`, or else the largest floating-point one or the token ids."""
    refuse_graphs(call.batch.tree)
    fields = {path: x for path, x in call.arguments.fields.items() if isinstance(x, Tensor) or is_image_list(x)}
    if wanted is not None:
        named = [path for path in fields if wanted in call.names_of(path)]
        if not named:
            raise unknown("input", str(wanted), [str(call.names_of(path)[0]) for path in fields])
        fields = {named[0]: fields[named[0]]}
    else:
        fields = without_auxiliaries(call, fields)

    embedded: dict[Path, Tokens] | None = None
    for path in sorted(fields, key=lambda path: fields[path][0].numel(), reverse=True):
        field = fields[path]
        if is_image_list(field):
            return ImageList(path)
        if field.is_floating_point():
            return Feed(path)
        if field.is_complex():
            raise ProbelightError(
                "The input is complex, and a map needs real numbers. Give the batch `torch.view_as_real` of it, and "
                "turn that back with `torch.view_as_complex` in the model, or in `forward=`."
            )
        if field.dtype == torch.uint8 or field.ndim > 3:
            return _pixel_feed(call, path)
        embedded = embedded_fields(call, fields) if embedded is None else embedded
        if path in embedded:
            return next(iter(embedded.values()))
    error = ProbelightError if wanted is None else NotApplicableError
    raise error(
        "The model gets no floating-point input, and no token ids that go whole into an `nn.Embedding`. "
        "Pass `forward=`, a function (module, batch) -> output that starts from such an input, and `input=` to name it."
    )


def refuse_graphs(batch: Any) -> None:
    if any(names.GRAPH_EDGES in path for path in trees.tensors(batch)) or hasattr(batch, names.GRAPH_EDGES):
        raise ProbelightError(
            "The batch is a graph, whose nodes and edges are not a row for each sample, so it cannot be explained. "
            "Leave the callback out, and use a tool for graphs such as `torch_geometric.explain`."
        )


def without_auxiliaries(call: Call, fields: dict[Path, Any]) -> dict[Path, Any]:
    """The fields that are neither a loss's targets nor masks, unless there are no others."""
    targets = call.supervision.targets if call.supervision else ()
    fields = {path: x for path, x in fields.items() if path not in targets} or fields
    return {path: x for path, x in fields.items() if not _is_auxiliary(call, path)} or fields


def _is_auxiliary(call: Call, path: Path) -> bool:
    """Whether the argument is named like a mask or, where no loss has shown the labels, like those."""
    guess_labels = not (call.supervision and call.supervision.knows_labels)
    return any(names.is_mask(name) or (guess_labels and names.is_label(name)) for name in call.names_of(path)[:2])


def _is_ids(seen: Any, ids: Tensor) -> bool:
    if not isinstance(seen, Tensor) or seen.shape != ids.shape:
        return False
    return seen.is_set_to(ids) or bool((seen == ids).all())  # the first needs no wait for a GPU


def embedded_fields(call: Call, fields: dict[Path, Any]) -> dict[Path, Tokens]:
    """The fields that an embedding reads, the largest vocabulary first: words before token types."""
    pair = call.take([0, call.size - 1])
    tensors = pair.arguments.tensors.items()
    candidates = {path: ids.flatten(0, -2) for path, ids in tensors if path in fields and ids.ndim in (2, 3)}
    found: list[tuple[int, Tokens]] = []

    def watch(name: str, embedding: nn.Embedding) -> Any:
        def record(_: nn.Module, args: tuple[Any, ...]) -> None:
            for path, ids in candidates.items():
                if args and (_is_ids(args[0], ids) or _is_ids(args[0], ids.T)):
                    found.append((embedding.num_embeddings, Tokens(path, name, not _is_ids(args[0], ids))))

        return embedding.register_forward_pre_hook(record)

    with ExitStack() as hooks, torch.no_grad():
        for name, part in call.module.named_modules():
            if isinstance(part, nn.Embedding):
                hooks.enter_context(watch(name, part))
        pair.function(pair.arguments.tree)
    return {feed.path: feed for _, feed in sorted(found, key=lambda entry: -entry[0])}


@torch.no_grad()
def _pixel_feed(call: Call, path: Path) -> Pixels:
    """Finds the floats for which the model gives the output that it gives for the integers."""
    dtype = next((w.dtype for w in call.module.parameters() if w.is_floating_point()), torch.get_default_dtype())
    pair = call.take([0, 0])
    expected = trees.tensors(pair.function(pair.take([0, 1]).arguments.tree)).values()
    gaps = {}
    for feed in (Pixels(path, dtype, 1), Pixels(path, dtype, 255)):
        outputs = trees.tensors(feed.run(pair.take([0, 1]), feed.read(pair))).values()
        gaps[feed] = max(_relative_gap(*both) for both in zip(outputs, expected, strict=True))
    closest = min(gaps, key=gaps.__getitem__)
    if gaps[closest] > torch.finfo(dtype).eps ** 0.5:
        raise ProbelightError(
            "The model takes integer pixels and gives another output for the same pixels as floats, so it has no "
            "gradient for them. Pass `forward=`, a function (module, batch) -> output that also takes float pixels."
        )
    return closest


def _relative_gap(output: Tensor, expected: Tensor) -> float:
    if output.shape != expected.shape:
        return torch.inf
    return float(((output.float() - expected.float()).norm() / expected.float().norm()).nan_to_num(0))
