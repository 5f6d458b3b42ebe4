"""A verdict's counts in words."""

from probelight.shortcuts.verdict import Tally


def account_of(tally: Tally, class_name: str | None, has_labels: bool) -> str:
    """`class_name` is None for a cue that is no one class's own. Without labels, the classes are the predicted ones."""
    fall = f"accuracy on them goes from {tally.accuracy:.0%} to {tally.accuracy_without:.0%}"
    if not has_labels:
        fall = f"{tally.accuracy_without:.0%} of them keep their prediction"
    if class_name is None:
        tested = "rightly predicted samples" if has_labels and tally.accuracy == 1 else "samples"
        return f"When {tested} get it from another class, {fall}."
    owners = f'It gives class "{class_name}" away.'
    if tally.carried is not None:
        samples = f'samples {"of class" if has_labels else "predicted as"} "{class_name}"'
        owners = f"{tally.carried} of {tally.of} {samples} have it, and {tally.elsewhere:.0%} of the others."
    return f'{owners} Without it, {fall}. With it, {tally.lured:.0%} of the others are taken for "{class_name}".'
