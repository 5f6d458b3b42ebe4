"""Linear probes of the watched layers."""

import numpy as np

from probelight.views.base import Snapshot, TooFewSamplesError, View, scikit_learn

PER_CLASS = 4


class LinearProbe(View):
    """How well a linear classifier reads the labels from each layer, on samples that it was not fitted to."""

    name = "linear_probe"
    fewest_samples = 64

    def show(self, snapshot: Snapshot) -> None:
        rows, classes = snapshot.classes()
        count = len(set(classes.tolist()))
        if count < 2:
            raise TooFewSamplesError(2, count, "classes")
        if len(rows) < PER_CLASS * count:
            raise TooFewSamplesError(PER_CLASS * count, len(rows), f"samples for {count} classes")
        # Every other sample of each class, so that both halves have all classes.
        order = classes.argsort(stable=True).numpy()
        folds = [(order[::2], order[1::2]), (order[1::2], order[::2])]
        classifier = scikit_learn("pipeline").make_pipeline(
            scikit_learn("preprocessing").StandardScaler(),
            scikit_learn("linear_model").RidgeClassifierCV(np.logspace(-2, 4, 7)),
        )
        for layer, features in snapshot.features.items():
            inputs = features.mean[rows].double().numpy()
            scores = scikit_learn("model_selection").cross_val_score(classifier, inputs, classes.numpy(), cv=folds)
            snapshot.log(f"{layer.name}/probe_accuracy", scores.mean())
