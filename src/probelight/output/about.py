"""The text card that says what was chosen automatically, and how to read the panels."""

from collections.abc import Collection, Sequence

from probelight.core.results.results import Results
from probelight.output.descriptions import DESCRIPTIONS

FIRST = ("overview", "faithfulness", "drift", "timeline")
HOW_TO_READ = "\n".join(["What to look at first", *(f"- {key}: {DESCRIPTIONS[key]}" for key in FIRST)])


def about(information: Sequence[str], results: Collection[Results]) -> str:
    lines = ["Check against the real step", *dict.fromkeys(f"- {found.check}" for found in results), ""]
    lines += ["Chosen automatically", *(f"- {text}" for text in information), "", HOW_TO_READ]
    # Here the dashboard's own fonts show the names, also those for which the training machine has no font.
    classes = {
        number: annotated.naming.classes[number]
        for annotated in (found.samples for found in results)
        if annotated is not None
        and annotated.outcome.label is not None
        and not annotated.outcome.label.is_floating_point()
        for number in sorted(annotated.outcome.label.tolist())
        if number in annotated.naming.classes
    }
    if classes:
        lines += ["", "Classes in the probe", *(f"- {number}: {name}" for number, name in list(classes.items())[:64])]
    return "\n".join(lines)
