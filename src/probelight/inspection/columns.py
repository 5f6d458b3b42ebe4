"""One table from several arguments: single columns, a block of numbers, and categories at their embeddings."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probelight.core.batch import Batch
from probelight.core.layout import Layout
from probelight.core.trees import Path
from probelight.inspection import names
from probelight.inspection.call import Call
from probelight.inspection.inputs import Feed

Site = tuple[str, int]  # an embedding's name, and which of its calls in a pass


@dataclass(frozen=True)
class Part:
    """Some columns of one argument. Categories have the `site` that embeds them."""

    path: Path
    name: str
    columns: range
    total: int  # the argument's columns
    site: Site | None = None


@dataclass(frozen=True)
class Columns(Feed):
    """Explained as `(batch, columns)`. With categories it is `(batch, columns, width)`, padded with zeros."""

    parts: tuple[Part, ...]

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(part.path for part in self.parts))

    def name(self, call: Call) -> str:
        return super().name(call) if len(self.paths) == 1 else "columns"

    def layout(self) -> Layout:
        return Layout("table", 2 if self._has_categories else None)

    def column_names(self, given: Sequence[str] | None) -> Sequence[str]:
        """The user's names are for all columns, or for the block of numbers. Others are named by their arguments."""
        if given is not None and len(given) == sum(len(part.columns) for part in self.parts):
            return given
        found: list[str] = []
        for part in self.parts:
            own = [part.name] if part.total == 1 else [f"{part.name} {column}" for column in part.columns]
            found += given if given is not None and part.site is None and len(given) == part.total > 1 else own
        return found

    def given(self, call: Call) -> Tensor:
        values = torch.cat([_block(call, part).float() for part in self.parts], 1)
        return values[..., None] if self._has_categories else values

    def read(self, call: Call) -> Tensor:
        if not self._has_categories:
            return torch.cat([_block(call, part) for part in self.parts], 1)
        vectors: dict[Site | None, Tensor] = {}
        with (
            torch.no_grad(),
            _embeddings_watched(call.module, lambda site, _, output: vectors.setdefault(site, output.clone()).clone()),
        ):
            call.function(call.arguments.take(range(call.size)).tree)
        blocks = [vectors.get(x.site, _block(call, x)).reshape(call.size, len(x.columns), -1) for x in self.parts]
        width = max(block.shape[2] for block in blocks)
        return torch.cat([F.pad(block, (0, width - block.shape[2])) for block in blocks], 1)

    def others(self, call: Call) -> Batch:
        return call.arguments

    def run(self, call: Call, explained: Tensor) -> Any:
        arguments, vectors = call.arguments, {}
        for part, block in zip(self.parts, explained.split([len(part.columns) for part in self.parts], 1), strict=True):
            if part.site is not None:
                vectors[part.site] = block
            else:
                field, numbers = arguments.fields[part.path], block[..., 0] if self._has_categories else block
                arguments = arguments.replace(part.path, numbers.reshape(field.shape).to(field.dtype, copy=True))

        def swap(site: Site, _: Tensor, output: Tensor) -> Tensor:
            return (
                output
                if site not in vectors
                else vectors[site][..., : output.shape[-1]].reshape(output.shape).to(output, copy=True)
            )

        with _embeddings_watched(call.module, swap):
            return call.function(arguments.tree)

    @property
    def _has_categories(self) -> bool:
        return any(part.site for part in self.parts)


def find_columns(call: Call, fields: dict[Path, Tensor], is_table: Callable[[Path], bool]) -> Columns | None:
    """The table among these arguments, if it is more than one block of numbers."""
    flat = {path: x for path, x in fields.items() if x.ndim <= 2 and not names.is_about_tokens(call.names_of(path)[0])}
    numbers = {path: x for path, x in flat.items() if x.is_floating_point()}
    categories = _categories(call, {path: x for path, x in flat.items() if x.dtype in (torch.int32, torch.int64)})
    chosen = [path for path, x in numbers.items() if x[0].numel() == 1]
    widest = max(numbers, key=lambda path: numbers[path][0].numel(), default=None)
    if categories and widest is not None and widest not in chosen and is_table(widest):
        chosen.insert(0, widest)
    parts = [_part(call, path, range(numbers[path][0].numel())) for path in chosen] + categories
    if not categories and len(chosen) < 2 and all(numbers[path].ndim == 2 for path in chosen):
        return None
    return Columns(parts[0].path, tuple(parts))


def _part(call: Call, path: Path, columns: range, site: Site | None = None) -> Part:
    name = str(call.names_of(path)[0]).rpartition(".")[2]
    return Part(path, name, columns, call.arguments.fields[path][0].numel(), site)


def _block(call: Call, part: Part) -> Tensor:
    block: Tensor = call.arguments.fields[part.path].reshape(call.size, -1)[:, part.columns.start : part.columns.stop]
    return block


def _categories(call: Call, fields: dict[Path, Tensor]) -> list[Part]:
    """The columns of integers that embeddings read: one at a time, or together with an offset for each.

    Equal values prove nothing, so each column is moved by a step of its own, to see where that arrives.
    """
    if not fields or not any(isinstance(part, nn.Embedding) for part in call.module.modules()):
        return []
    some = call.take([row % call.size for row in range(max(min(call.size, 8), 2))])
    seen, arguments, steps = _ids_read(some, {}), some.arguments, dict[Path, Tensor]()
    for path in fields:
        field = arguments.fields[path]
        if _may_be_categories(field.reshape(some.size, -1), seen, any(map(names.is_categories, call.names_of(path)))):
            steps[path] = torch.arange(field[0].numel()) + 1 + sum(map(len, steps.values()))
            arguments = arguments.replace(path, field + steps[path].to(field).view(field.shape[1:]))
    moved = _ids_read(replace(some, arguments=arguments), seen) if steps else {}
    arrived = {site: (ids - seen[site])[:1].flatten().tolist() for site, ids in moved.items() if ids.ndim}
    found = []
    for path, own in ((path, x.tolist()) for path, x in steps.items()):
        parts = [range(len(own))] if own in arrived.values() else [range(x, x + 1) for x in range(len(own))]
        for columns in parts:
            sites = [site for site, step in arrived.items() if step == own[columns.start : columns.stop]]
            found += [_part(call, path, columns, site) for site in sites[:1]]
    return found


def _may_be_categories(block: Tensor, seen: dict[Site, Tensor], is_named: bool) -> bool:
    """Ids that go whole and unchanged into one embedding are a text, unless their name says otherwise."""
    read = [ids.reshape(len(block), -1).long() for ids in seen.values() if ids.shape[:1] == (len(block),)]
    offsets = [ids - block for ids in read if ids.shape == block.shape]
    is_text = block.shape[1] > 1 and not is_named and any(not x.any() for x in offsets)
    alone = any(ids.shape[1] == 1 and bool((ids == block).all(0).any()) for ids in read)
    return not is_text and (
        alone or any(bool((x == x[0]).all()) and (is_named or bool(x[0].diff().any())) for x in offsets)
    )


@torch.no_grad()
def _ids_read(call: Call, valid: dict[Site, Tensor]) -> dict[Site, Tensor]:
    """What each embedding is given in one pass. Where `valid` has ids, it looks those up instead."""
    seen: dict[Site, Tensor] = {}
    calls: Counter[str] = Counter()

    def hook(name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        calls[name] += 1
        if args:
            seen[name, calls[name]] = args[0].clone()
        return (valid[name, calls[name]], *args[1:]) if (name, calls[name]) in valid else args

    with ExitStack() as hooks:
        for name, part in _embeddings(call.module):
            hooks.enter_context(part.register_forward_pre_hook(partial(hook, name)))
        call.function(call.arguments.take(range(call.size)).tree)
    return seen


def _embeddings(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Embedding)]


@contextmanager
def _embeddings_watched(model: nn.Module, edit: Callable[[Site, Tensor, Tensor], Tensor]) -> Iterator[None]:
    """Puts `edit(site, ids, output)` in the place of each embedding's output."""
    calls: Counter[str] = Counter()

    def hook(name: str, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        calls[name] += 1
        return edit((name, calls[name]), args[0], output) if args else output

    with ExitStack() as hooks:
        for name, part in _embeddings(model):
            hooks.enter_context(part.register_forward_hook(partial(hook, name), prepend=True))
        yield
