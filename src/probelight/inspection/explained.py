"""All the inputs that are explained: the main one, which keeps the plain keys, and those beside it."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from probelight.core.config import Config
from probelight.core.layout import Kind, Layout
from probelight.core.messages import ArgumentError, Messages, ProbelightError
from probelight.inspection import names
from probelight.inspection.call import Call
from probelight.inspection.columns import find_columns
from probelight.inspection.inputs import Feed, ImageList, choose_feed, embedded_fields, without_auxiliaries
from probelight.inspection.labels import same_numbers
from probelight.inspection.layout import find_layout
from probelight.inspection.spectrogram import Spectrogram, find_spectrogram
from probelight.inspection.trace import Trace, trace

MOST_SIDES = 7
_QUIET = Messages(silent=True)


@dataclass(frozen=True)
class Side:
    """An input beside the main one."""

    name: str
    feed: Feed
    layout: Layout


@dataclass(frozen=True)
class Explained:
    """The main input with its trace and layout, and the others."""

    feed: Feed
    trace: Trace
    layout: Layout
    sides: tuple[Side, ...] = ()


def one_argument(call: Call, config: Config, messages: Messages) -> Explained:
    """The argument that `input=` names or else the largest, as the model is given it."""
    return _traced(call, choose_feed(call, config.input), config.kind, messages)


def all_inputs(call: Call, config: Config, messages: Messages) -> Explained:
    """Every input in the form that says most. `input=` picks one, and an argument that it names is taken as it is."""
    fields = without_auxiliaries(call, call.arguments.tensors)
    if config.input is not None and config.input != "columns":
        return one_argument(call, config, messages)
    table = find_columns(call, fields, lambda path: _traced(call, Feed(path), None, _QUIET).layout.kind == "table")
    rest = {path: x for path, x in fields.items() if table is None or path not in table.paths}
    feeds: list[Feed] = [Feed(path) for path, x in rest.items() if x.is_floating_point()]
    texts = {path: x for path, x in rest.items() if not (x.is_floating_point() or x.is_complex()) and x.ndim in (2, 3)}
    texts = {path: x for path, x in texts.items() if not any(map(names.is_about_tokens, call.names_of(path)))}
    feeds += embedded_fields(call, texts).values() if texts and len(fields) > 1 else ()
    try:
        main = choose_feed(call, config.input if table is None else None)
    except ProbelightError:
        if table is None:
            raise
        main = table
    if table is not None and (main.path in table.paths or config.input is not None):
        main = table
    traced, found = trace(call, main), None
    if spectrogram := find_spectrogram(call, main, traced):
        with suppress(ArgumentError):  # `kind` is that of the waveform
            found = _traced(call, spectrogram, config.kind, messages)
    found = found or _traced(call, main, config.kind, messages, traced)
    if config.input is not None or isinstance(main, ImageList):
        return found
    return replace(found, sides=_sides(call, [x for x in (*feeds, table) if x and x.path not in main.paths], main))


def key_of(name: str) -> str:
    """An input's name as a part of a logged key."""
    return re.sub(r"[^\w.+ -]", "_", name)[:50] or "input"


def _sides(call: Call, feeds: list[Feed], main: Feed) -> tuple[Side, ...]:
    """Those that the output has a gradient for, the largest first."""
    sides: dict[str, Side] = {}
    for feed in sorted(feeds, key=lambda feed: -call.arguments.fields[feed.path][0].numel()):
        if len(sides) < MOST_SIDES and not _is_bookkeeping(call, feed, main):
            with suppress(ProbelightError, RuntimeError):  # a shape that we cannot draw, or no gradient
                found, name = _traced(call, feed, None, _QUIET), key_of(feed.name(call))
                if found.trace.differentiable and not found.trace.ignore_detach and name != key_of(main.name(call)):
                    sides.setdefault(name, Side(name, feed, found.layout))
    return tuple(sides.values())


def _is_bookkeeping(call: Call, feed: Feed, main: Feed) -> bool:
    """Whether it is empty, a label, a length or weight, or a mask over the main input."""
    field, name = call.arguments.fields[feed.path], call.names_of(feed.path)[0]
    if not field.numel() or names.is_label(name):
        return True
    if not field.is_floating_point():  # a copy of a text would be embedded in the same call
        return same_numbers(field, call.arguments.fields[main.path])
    if field[0].numel() == 1:
        return len(feed.paths) == 1 and names.is_identifier(name)
    lies_over = {*field.shape[1:]} <= {1, *call.arguments.fields[main.path].shape[1:]}
    return lies_over and bool(((field == 0) | (field == 1)).all())


def _traced(call: Call, feed: Feed, kind: Kind | None, messages: Messages, traced: Trace | None = None) -> Explained:
    traced = traced or trace(call, feed)
    # A transformer reads a table's columns as it does a signal's steps, so there the name decides.
    is_table = traced.input.ndim == 2 and any(map(names.is_table, call.names_of(feed.path)))
    layout = feed.layout() or find_layout(traced, kind or ("table" if is_table else None), messages)
    if isinstance(feed, Spectrogram):
        layout = replace(layout, frequency_axis=feed.frequency_axis)
    return Explained(feed, traced, layout)
