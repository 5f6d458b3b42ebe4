"""A verdict's counts in words."""

from probelight.shortcuts.verdict import Tally


def account_of(tally: Tally, class_name: str | None) -> str:
    """`class_name` is None for a cue that is no one class's own."""
    fall = f"accuracy on them goes from {tally.accuracy:.0%} to {tally.accuracy_without:.0%}"
    if class_name is None:
        return f"When samples get it from another class, {fall}."
    owners = f'It gives class "{class_name}" away.'
    if tally.carried is not None:
        owners = (
            f'{tally.carried} of {tally.of} samples of class "{class_name}" have it, '
            f"and {tally.elsewhere:.0%} of the others."
        )
    return f'{owners} Without it, {fall}. With it, {tally.lured:.0%} of the others are taken for "{class_name}".'
