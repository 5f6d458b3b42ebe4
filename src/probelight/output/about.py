"""The text card that says what was chosen automatically, and how to read the panels."""

from collections.abc import Collection, Sequence

from probelight.core.results.results import Results

HOW_TO_READ = """How to read the panels
- overview, heatmaps: what speaks for the class. Bright is more; for signed methods red is for and blue against. \
Each map has its own scale. A red caption is a mistake.
- timeline: the same samples over the epochs.
- drift: the share of a map that moved since the last run. It falls as the model settles.
- entropy, gini: how spread out, and how concentrated, the maps are. Neither is good or bad in itself.
- completeness_error, sampling_error: how far to trust a sampled method. More samples lower them.
- empty_fraction, nonfinite_fraction: maps that show nothing, and are left out of the other numbers."""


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
