"""A decision tree as a readable proxy for a model of tables."""

import numpy as np
import torch

from probelight.core.messages import NotApplicableError, require_count
from probelight.isolation.randomness import private_generator
from probelight.views.base import Snapshot, View, scikit_learn


class ProxyTree(View):
    """A decision tree of at most `depth` that mimics the network's predictions, as rules.

    Its fidelity is the fraction of held-out samples on which it agrees with the network, or R² for a regression.
    """

    name = "proxy_tree"
    kinds = ("table",)
    fewest_samples = 64

    def __init__(self, depth: int = 3) -> None:
        self.depth = require_count("depth", depth, most=8)

    def show(self, snapshot: Snapshot) -> None:
        annotated, trees = snapshot.annotated, scikit_learn("tree")
        predictions = annotated.outcome.prediction
        if predictions is None:
            raise NotApplicableError("It needs a classifier or a regression.")
        columns = annotated.layout.channels_first(annotated.inputs).float().mean(1).cpu().numpy()
        order = torch.randperm(len(annotated), generator=private_generator(snapshot.passes.seed)).numpy()
        held_out, fitted = order[: len(order) // 3], order[len(order) // 3 :]
        regression = predictions.is_floating_point()
        answers = predictions.numpy() if regression else np.array([annotated.name_of(one) for one in predictions])
        kind = trees.DecisionTreeRegressor if regression else trees.DecisionTreeClassifier
        tree = kind(max_depth=self.depth, min_samples_leaf=5, random_state=0).fit(columns[fitted], answers[fitted])
        fidelity = tree.score(columns[held_out], answers[held_out])
        rules = trees.export_text(tree, feature_names=list(annotated.naming.columns(columns.shape[1])))
        snapshot.log("proxy_tree/fidelity", fidelity)
        snapshot.log("proxy_tree/rules", f"Fidelity on {len(held_out)} held-out samples: {fidelity:.2f}\n\n{rules}")
