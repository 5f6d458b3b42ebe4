"""Testing with concept activation vectors (TCAV)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from probelight.core.arguments import TensorSpec, as_tensor
from probelight.core.config import checked_name
from probelight.core.messages import ArgumentError, NotApplicableError
from probelight.execution.baselines import as_inputs
from probelight.execution.features import features_of, named_layer, units_of
from probelight.execution.passes import Passes
from probelight.execution.plan import TracedModel
from probelight.inspection.layers.choice import Layer
from probelight.isolation.randomness import private_generator
from probelight.objectives.classification import Multiclass
from probelight.views.base import Snapshot, TooFewSamplesError, View

FEWEST_EXAMPLES = 10
MOST_CLASSES = 10
PER_CLASS = 32
RANDOM_SETS = 500
LEVEL = 0.05


class Concepts(View):
    """TCAV (Kim et al., arXiv 1711.11279): the fraction of a class's samples whose logit rises towards a concept.

    A concept's direction is the mean of its examples less that of the `random` ones, by default the validation samples.
    Its pull on the logit is significant if random sets of the same size rarely have as much. (A t-test on repeated
    scores would call a fixed set of random examples significant too.)

    Args:
        examples: for each concept's name, a tensor of inputs as the model gets them.
        layer: by default the last but one of the watched layers.
        classes: by default the first ten among the samples.
    """

    name = "concepts"
    fewest_samples = 32

    def __init__(
        self,
        examples: Mapping[str, TensorSpec],
        layer: str | None = None,
        classes: Sequence[int] | None = None,
        random: TensorSpec | None = None,
    ) -> None:
        self.examples = {checked_name("A concept's name", name): _examples(name, x) for name, x in examples.items()}
        self.layer, self.classes, self.random = layer, classes, None if random is None else _examples("random", random)

    def prepare(self, traced: TracedModel) -> None:
        if not isinstance(traced.plan.objective.task, Multiclass):
            raise NotApplicableError("It is for classifiers.")
        self._named = None if self.layer is None else named_layer(traced, self.layer)

    def show(self, snapshot: Snapshot) -> None:
        passes, layer = snapshot.passes, self._named or list(snapshot.features)[-2:][0]
        rows, labels = snapshot.classes()
        classes = list(self.classes or labels.unique().tolist()[:MOST_CLASSES])
        slopes = {one: _slopes(passes, layer, rows[labels == one][:PER_CLASS], one) for one in classes}

        def features(inputs: Tensor | None) -> Tensor:
            given = None if inputs is None else as_inputs(passes, inputs, "examples")
            return features_of(passes, [layer], given)[0][layer].mean.cpu().double()

        others = features(self.random)
        for name, inputs in self.examples.items():
            own = features(inputs)
            direction, by_chance = own.mean(0) - others.mean(0), _random_directions(own, others, passes.seed)
            for one, slope in slopes.items():
                pull, null = slope.mean(0) @ direction, by_chance @ slope.mean(0)
                p_value = torch.special.erfc((pull / null.std()).abs() / 2**0.5).nan_to_num(1)
                key = f"concepts/{name}/class_{one}"
                snapshot.log(f"{key}/tcav", (slope @ direction > 0).float().mean())
                snapshot.log(f"{key}/p_value", p_value)
                snapshot.log(f"{key}/significant", p_value < LEVEL / (len(classes) * len(self.examples)))


def _examples(name: str, given: TensorSpec) -> Tensor:
    examples = as_tensor(name, given, "a batch of inputs", 2)
    if len(examples) < FEWEST_EXAMPLES:
        raise ArgumentError(f"{name!r} has {len(examples)} examples, too few to mean anything. Give {FEWEST_EXAMPLES}.")
    return examples


def _slopes(passes: Passes, layer: Layer, rows: Tensor, target: int) -> Tensor:
    """The gradient of the class's logit for each unit, summed over its positions: `(samples, units)`."""
    if len(rows) < 4:
        raise TooFewSamplesError(4, len(rows), f"samples of class {target}")
    task, slopes, held = passes.plan.objective.task, [], []
    assert isinstance(task, Multiclass)

    def hold(output: Tensor) -> Tensor:
        held.append(output.clone().requires_grad_())
        return held[-1].clone()

    for part, _ in passes.blocks(samples=len(rows)):
        with layer.edited(passes.call.module, hold):
            logits = task.by_class(passes.runner.logits_of(passes.inputs[rows[part]], rows[part].tolist()))
        gradient = units_of(layer, passes.runner.backward(logits[:, target], [held.pop()])[0])
        slopes.append(gradient.reshape(*gradient.shape[:2], -1).sum(2))
    return torch.cat(slopes).cpu().double()


def _random_directions(own: Tensor, others: Tensor, seed: int) -> Tensor:
    """The null distribution of a concept's direction, from random splits of all examples into the two sets."""
    pool = torch.cat([own, others])
    places = torch.rand(RANDOM_SETS, len(pool), generator=private_generator(seed), dtype=torch.float32).argsort(1)
    return torch.where(places < len(own), 1 / len(own), -1 / len(others)).double() @ (pool - pool.mean(0))
