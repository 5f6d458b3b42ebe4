"""One line for each logged key, which dashboards show beside its panel."""

# By a key's last part. They quote nothing of the user's, because TensorBoard reads them as Markdown.
DESCRIPTIONS = {
    "overview": "Start here: fixed validation samples, each beside its maps of what speaks for the explained class.",
    "faithfulness": "Which map to believe: how much more its top regions decide the answer than its bottom ones. "
    "0 is a random map, and higher is better.",
    "drift": "The share of a map that moved since the last run, from 0 to 1. It falls as the model settles.",
    "heatmaps": "One method's maps of the fixed samples: what speaks for the explained class.",
    "timeline": "The same samples (rows) over the epochs (columns): how the maps change with training.",
    "importance": "Each feature's share of all attribution, over the epochs.",
    "histogram": "The distribution of the method's raw values.",
    "objects": "The objects that GrabCut cuts out of the images, starting from the maps.",
    "about": "What was checked and chosen automatically, and how to read the panels.",
    "seconds": "How long the run held up training.",
    "entropy": "How spread out the maps are, from 0 (one point) to 1 (even). Neither is good or bad in itself.",
    "gini": "How concentrated the maps are, from 0 (even) to 1 (one point). Neither is good or bad in itself.",
    "border_mass": "The share of a map in the outer tenth of the input. An even map of an image has 0.36.",
    "magnitude": "The mean of a map, in the method's own units. It rises as the score gets steeper or larger.",
    "agreement": "The correlation with the other methods' maps. Near 1, they tell one story.",
    "completeness_error": "How far the values are from summing to the change in the score. More samples lower it.",
    "sampling_error": "The noise in a sampled map, relative to its signal. More samples lower it.",
    "r_squared": "The share of the score's variance that LIME's proxy explains. Where it is low, distrust the map.",
    "empty_fraction": "The share of maps that are all zero. They are left out of the other numbers.",
    "nonfinite_fraction": "The share of maps with NaN or infinity. Above 0, the model has probably diverged.",
    "deletion": "The class's probability as the most attributed positions are removed. Lower is more faithful.",
    "insertion": "The class's probability as the most attributed positions are put back. Higher is more faithful.",
    "deletion_random": "Deletion in a random order. A faithful map's deletion is lower.",
    "insertion_random": "Insertion in a random order. A faithful map's insertion is higher.",
    "average_drop": "The probability lost when the input is multiplied by its map. Lower is better.",
    "infidelity": "The map's error in predicting what random patches cost the score: 0 is perfect and 1 useless.",
    "sensitivity": "How much a map changes under slight noise in the input. Lower is steadier.",
    "randomization": "The correlation with the map under random weights. Near 1, it shows the input and not the model.",
    "pointing_game": "The share of maps whose peak lies on the object.",
    "mass_inside": "The share of a map that lies on the object.",
    "iou": "The overlap of a map's strong part with the object, from 0 to 1.",
    "grabcut": "The overlap of the object with what GrabCut cuts out from the map, from 0 to 1.",
    "share": "Which input does the model use? This one's share of what all inputs together change in the score.",
    "score": "Is the model cheating? It rises towards 0.1 with the evidence for any cue. At a finding, its effect.",
    "evidence": "Samples before and after the suspected shortcut is swapped.",
    "findings": "Each shortcut that has been found, in words.",
    "probe_accuracy": "The held-out accuracy of a linear classifier on this layer. It rises as classes separate.",
    "cka": "The layer's similarity to itself at the last run. At 1, training has stopped changing it.",
    "dead_fraction": "The share of the layer's units that give one value for every sample.",
    "filters": "The first convolution's weights.",
    "feature_maps": "Where a few of the layer's units are active, on a few samples.",
    "top_patches": "The places in the samples that excite each unit most.",
    "embedding": "The samples in the two main directions of what the head reads. A cross is a wrong prediction.",
    "class_images": "The inputs that the model takes to be most typical of each class.",
    "unit_images": "The inputs that excite each unit most.",
    "tcav": "The share of the class's samples whose logit rises towards the concept.",
    "p_value": "The chance that random examples would give so strong a concept.",
    "significant": "1 if the concept passes the test against random ones, else 0.",
    "fidelity": "How often a small decision tree gives the model's own answer, on held-out samples.",
    "rules": "A small decision tree that imitates the model.",
}
OF_CUE = (
    "The share of a class's probability that follows this cue when it is swapped between classes. It is no alert by "
    "itself: honest models use colour and texture too."
)
OF_USERS = "A statistic of your own: its mean over the fixed samples."


def description_of(key: str) -> str:
    """What is logged under this key. That of a group, such as "gini/right", is its statistic's."""
    *_, statistic, last = key.split("/")
    if statistic == "shortcut" and last not in ("score", "evidence", "findings", "seconds"):
        return OF_CUE
    if last in ("right", "wrong") or last.removeprefix("class_").isdigit():
        group = "this class" if last.startswith("class_") else f"{last} predictions"
        return f"{DESCRIPTIONS.get(statistic, OF_USERS)} For {group} only."
    return DESCRIPTIONS.get(last, OF_USERS)
