"""DeepLIFT's rules: every operation passes back multipliers for its change from a baseline, not its slope."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probelight.core.messages import NotApplicableError
from probelight.execution.baselines import serves_all
from probelight.execution.passes import Passes
from probelight.execution.rules.explicit import WRITTEN_OUT
from probelight.execution.rules.rewriting import ACTIVATIONS, Rewriter, Rule, is_live, only_input_is_live, redirected
from probelight.inspection.operations import Operation

_ELEMENTWISE = ACTIVATIONS | set(
    "exp expm1 log log1p sqrt rsqrt square pow ipow reciprocal rdiv rtruediv erf sign".split()
)
_OFFSET = {"sigmoid", "hardsigmoid", "log_sigmoid", "softplus", "exp"}
_PRODUCTS = {"mul", "multiply", "matmul", "bmm", "mm", "linear"}
_QUOTIENTS = {"div", "divide", "true_divide"}
_OTHER_WAY = 'Its forward pass takes another way for the baseline than for the sample. Use "integrated_gradients".'


Tape = list[tuple[str, list[Tensor]]]  # each operation that has a rule, with what it got
Chunk = tuple[slice, slice, Tensor, Tensor, Rewriter]  # rows, baselines, inputs, scores and rules


def multipliers(passes: Passes, baselines: Tensor, own_pass: bool) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields each chunk's rows, baselines and multipliers, which are DeepLIFT's stand-in for gradients.

    Times the change in the input, they sum to the change in the score. With `own_pass` there is one baseline, and the
    pass over the samples replaces the shared one.
    """
    tapes = _Tapes(passes, baselines)
    for rows, draws, inputs, scores, rules in tapes.from_one() if own_pass else tapes.from_each():
        rules.require_rules(scores, '"integrated_gradients" or "shap"')
        yield rows, draws, passes.runner.backward(scores, [inputs])[0]


class _Tapes:
    """Passes over the samples, each paired with one over its baselines. The latest tape is kept for the next chunk."""

    def __init__(self, passes: Passes, baselines: Tensor) -> None:
        self.passes, self.baselines, self.for_all = passes, baselines, serves_all(passes)
        self.tape: Tape = []
        self.recorded: object = None

    def from_one(self) -> Iterator[Chunk]:
        only = slice(0, 1)
        for rows, inputs, scores, rules in self.passes.own_pass(partial(self._rules, only), memory=2):
            yield rows, only, inputs, scores, rules

    def from_each(self) -> Iterator[Chunk]:
        # Samples and draws swap roles: the baselines stay while the samples go by, so one tape can serve many chunks.
        for draws, rows in self.passes.blocks(len(self.passes), samples=len(self.baselines), memory=2):
            inputs, rules = self.passes.repeated(rows, draws).detach().requires_grad_(), self._rules(draws, rows)
            with self.passes.runner.lean(inputs.shape[:2].numel()), rules:
                scores = self.passes.scores(inputs, rows)
            yield rows, draws, inputs, scores, rules

    def _rules(self, draws: slice, rows: slice) -> "DeepLiftRules":
        passes = self.passes
        inputs = self.baselines[draws, None].expand_as(passes.repeated(rows, draws))
        wanted = (draws, inputs.shape, None if self.for_all else rows)  # all that the tape depends on
        if wanted != self.recorded:
            self.tape.clear()  # the last chunk's rules still hold it
            self.recorded = wanted
            # A linear score adds nothing to the tape, so the classes need not be known yet.
            run = passes.runner.logits_of if passes.plan.objective.linear_in_logits else passes.scores_of
            with passes.runner.lean(inputs.shape[:2].numel()), DeepLiftRules(self.tape, recording=True):
                run(inputs.flatten(0, 1).detach().requires_grad_(), passes.samples_in(rows, len(inputs)))
        return DeepLiftRules(self.tape, recording=False)


class DeepLiftRules(Rewriter):
    """DeepLIFT's backward rules, in two passes.

    With `recording`, a pass over the baselines writes each rule's operands to `tape`. A pass over the samples then
    pairs its operations with those.
    """

    def __init__(self, tape: Tape, recording: bool) -> None:
        super().__init__()
        self.tape, self.recording = tape, recording
        self._pending = iter(tape)

    def rule_for(self, operation: Operation) -> Rule | None:
        name, second = operation.name, operation.args[1] if len(operation.args) > 1 else None
        name = f"{name}imum" if name in ("max", "min") and isinstance(second, Tensor) else name
        if name in WRITTEN_OUT:
            return partial(self._in_steps, WRITTEN_OUT[name])
        if name in _ELEMENTWISE and only_input_is_live(operation):
            return partial(self._paired, _rescale_relu if name == "relu" else _rescale, 1)
        if name in _PRODUCTS and is_live(operation.input) and is_live(second):
            return partial(self._paired, _product, 2)
        if name in _QUOTIENTS and is_live(second) and not operation.kwargs:
            return partial(self._in_steps, lambda top, bottom: top * bottom.reciprocal())
        if name in ("softmax", "log_softmax"):
            return partial(self._paired, _softmax, 1)
        if "max_pool" in name or name in ("max", "min", "amax", "amin"):
            return partial(self._paired, _extreme, 1)
        return None

    def _in_steps(self, steps: Any, operation: Operation) -> Any:
        with self:
            return steps(*operation.args, **operation.kwargs)

    def _paired(self, rule: Any, count: int, operation: Operation) -> Any:
        operands = [operation.input, *operation.args[1:count]]
        if self.recording:
            self.tape.append((operation.name, [operand.detach().clone() for operand in operands]))
            return operation.run()
        name, before = next(self._pending, ("", []))
        if name != operation.name or [x.shape for x in before] != [x.shape for x in operands]:
            raise NotApplicableError(_OTHER_WAY)
        return rule(operation, *before)


def _is_unchanged(now: Tensor, step: Tensor, scale: float = 0) -> Tensor:
    """Marks the elements whose change is too small to divide by. Never true if a ReLU's input changes sign."""
    return step.abs() <= now.abs().add_(scale).mul_(0.3 * math.sqrt(torch.finfo(now.dtype).eps))


def _with_slope(operation: Operation) -> tuple[Tensor, Tensor]:
    """The result and the derivative of an operation that works on each element alone."""
    input = operation.input.detach().requires_grad_()
    output = operation.on(input)
    return output.detach(), torch.autograd.grad(output, input, torch.ones_like(output))[0]


def _rescale_relu(operation: Operation, before: Tensor) -> Tensor:
    """The rescale rule for ReLU, in fewer steps: the fraction of the input's change that lies above zero."""
    now = operation.input.detach()
    way = (now - before).abs_().clamp_(min=torch.finfo(now.dtype).tiny)
    return redirected(now.relu(), operation.input, torch.maximum(now, before).div_(way).clamp_(0, 1).mul)


def _rescale(operation: Operation, before: Tensor) -> Tensor:
    """The rescale rule: the multiplier is the change in the output divided by the change in the input."""
    now = operation.input.detach()
    (output, slope), step = _with_slope(operation), now - before
    # Near zero, the change of a function that is not zero there is lost in the rounding of its output.
    unchanged = _is_unchanged(now, step, scale=operation.name in _OFFSET)
    ratio = torch.where(unchanged, slope.nan_to_num(0, 0, 0), (output - operation.on(before)).div_(step))
    return redirected(output, operation.input, ratio.mul)


def _product(operation: Operation, first_before: Tensor, second_before: Tensor) -> Tensor:
    """The rule for products: each factor's change times the other's mean, which is its Shapley value."""
    first, second = operation.args[:2]
    first_mean, second_mean = (first.detach() + first_before) / 2, (second.detach() + second_before) / 2
    linear = operation.on(first, second_mean) + operation.on(first_mean, second)
    return redirected(operation.on(first.detach(), second.detach()), linear)


def _softmax(operation: Operation, before: Tensor) -> Tensor:
    """The rule for softmax: its Jacobian at the logarithmic mean of the two outputs, which gives the exact change."""
    axis = operation.argument(1, "dim")
    axis = 1 if axis is None else axis
    now = operation.input.detach()
    log_now, log_before = now.log_softmax(axis), before.log_softmax(axis)
    step = (log_now - log_before).abs().nan_to_num(0, torch.inf)
    mean = torch.maximum(log_now, log_before).exp() * torch.where(step > 0, -torch.expm1(-step) / step, 1)
    shares = mean / mean.sum(axis, keepdim=True)

    def backward(gradient: Tensor) -> Tensor:
        gradient = gradient if operation.name == "log_softmax" else gradient * mean
        return (gradient - shares * gradient.sum(axis, keepdim=True)).to(now.dtype)

    return redirected(operation.on(now), operation.input, backward)


def _extreme(operation: Operation, before: Tensor) -> Any:
    """The rule for maxima: a rise goes to the sample's argmax and a fall to the baseline's. Minima are mirrored."""
    now, before = operation.input.detach().clone().requires_grad_(), before.detach().requires_grad_()
    results = operation.on(now), operation.on(before)
    output, output_before = (result[0] if isinstance(result, tuple) else result for result in results)
    change = (output - output_before).detach()
    own = change.clamp(max=0) if "min" in operation.name else change.clamp(min=0)

    def backward(gradient: Tensor) -> Tensor:
        (plain,) = torch.autograd.grad(output, now, gradient, retain_graph=True)
        credit = torch.autograd.grad(
            [output, output_before], [now, before], [gradient * own, gradient * (change - own)]
        )
        step = now - before
        return torch.where(_is_unchanged(now, step), plain, (credit[0] + credit[1]).div_(step))

    replaced = redirected(output.clone(), operation.input, backward)
    return type(results[0])((replaced, *results[0][1:])) if isinstance(results[0], tuple) else replaced
