"""Fused operations written out in their steps, so that each step can be watched or given a rule."""

import math
from typing import Any

import torch
from torch import Tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    logits = query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if attn_mask is None:
        return logits.softmax(-1) @ value
    hidden = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask == -torch.inf
    if attn_mask.dtype != torch.bool:
        logits = logits + attn_mask.masked_fill(hidden, 0)
    weights = logits.masked_fill(hidden, torch.finfo(logits.dtype).min).softmax(-1)
    blind = hidden.all(-1, keepdim=True)  # the kernel gives zeros for a row that sees nothing
    return (weights @ value).masked_fill(blind, 0)


def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    normalised = rms_norm(input - input.mean(axes, keepdim=True), normalized_shape, weight, eps)
    return normalised if bias is None else normalised + bias


def rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    mean_square = (input * input).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normalised = input * (mean_square + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return normalised if weight is None else normalised * weight


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    groups = input.reshape(len(input), num_groups, -1)
    normalised = layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    per_channel = (-1, *[1] * (input.ndim - 2))
    normalised = normalised if weight is None else normalised * weight.view(per_channel)
    return normalised if bias is None else normalised + bias.view(per_channel)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    signal, gate = input.chunk(2, dim)
    return signal * gate.sigmoid()


def maximum(input: Tensor, other: Tensor) -> Tensor:
    return other + (input - other).relu()


def minimum(input: Tensor, other: Tensor) -> Tensor:
    return other - (other - input).relu()


WRITTEN_OUT: dict[str, Any] = {
    function.__name__: function
    for function in (scaled_dot_product_attention, layer_norm, rms_norm, group_norm, glu, maximum, minimum)
}
