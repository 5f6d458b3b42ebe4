"""The user's own swaps, from `interventions=`. They are tested without signs: the user has said what is no evidence."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from probelight.core.batch import plain
from probelight.core.config import checked_name
from probelight.core.messages import ArgumentError, is_out_of_memory
from probelight.shortcuts import thresholds
from probelight.shortcuts.cues.choice import NAMES
from probelight.shortcuts.cues.cue import Description, Sides, Swap
from probelight.shortcuts.reliance import Lead, verdict_on_lead
from probelight.shortcuts.swapping import Intervention, Pairs
from probelight.shortcuts.verdict import Verdict

OWN_SHARE = 0.5  # a cue is one class's own if no other class gains this much of what that one does
_FORM = "a function (recipients, donors) -> the recipients with the donors' cue"


def checked_swaps(swaps: Mapping[str, Swap] | None) -> dict[str, Swap]:
    if swaps is not None and not isinstance(swaps, Mapping):
        raise ArgumentError(f'`interventions` must be a mapping such as {{"name": swap}}, where swap is {_FORM}.')
    for name, swap in (swaps or {}).items():
        if checked_name("An intervention's name", name) in (*NAMES, "score", "evidence", "findings"):
            raise ArgumentError(
                f"An intervention cannot be named {name!r}, which is a key of ours. Choose another name."
            )
        if not callable(swap):
            raise ArgumentError(f"The intervention {name!r} must be {_FORM}, not {swap!r}.")
    return dict(swaps or {})


def swapped(name: str, swap: Swap, recipients: Tensor, donors: Tensor) -> Tensor:
    """Calls the user's swap on copies of the inputs, and checks what it gives."""
    try:
        changed = swap(recipients, donors)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ArgumentError(
            f"The intervention {name!r} raised {type(error).__name__}: {error}. It must be {_FORM}, for tensors "
            f"such as {tuple(recipients.shape)} of {recipients.dtype} on {recipients.device}."
        ) from error
    if not isinstance(changed, Tensor) or changed.shape != recipients.shape:
        found = f"shape {tuple(changed.shape)}" if isinstance(changed, Tensor) else f"a {type(changed).__name__}"
        raise ArgumentError(
            f"The intervention {name!r} must return a tensor of shape {tuple(recipients.shape)}, not {found}."
        )
    return plain(changed).to(recipients)


def verdict_on_swap(intervention: Intervention, name: str, swap: Swap, proposing: Pairs, testing: Tensor) -> Verdict:
    """Tests the class that gains most when its samples are the donors. The verdict has no remedy: `swap` is one."""
    by_rows, classes = intervention.by_rows(partial(swapped, name, swap)), intervention.classes
    after, control = (intervention.probabilities(by_rows, proposing.rows, x) for x in (proposing.other, proposing.same))
    offered = classes[proposing.other]
    gains = (after - control).gather(1, offered[:, None])[:, 0].nan_to_num(0)
    labels = [label for label in offered.unique().tolist() if (classes[testing] == label).any()]
    (gain, label), *rivals = sorted(((float(gains[offered == one].mean()), one) for one in labels), reverse=True)
    own = classes[testing] == label
    carriers = testing[own][intervention.confidence[testing[own]].argsort(descending=True)]
    description, sides = Description(name, f'what "{name}" swaps', {}), Sides(label, carriers, testing[~own], name)
    verdict = verdict_on_lead(intervention, Lead(description, sides, by_rows, None, thresholds.DECLARED))
    return replace(verdict, label=None) if rivals and rivals[0][0] > OWN_SHARE * gain else verdict
