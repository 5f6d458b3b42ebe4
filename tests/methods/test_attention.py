"""Against the weights that the models give out themselves when asked."""

import copy
from functools import reduce

import pytest
import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.testing import assert_close

from probelight import ProbelightError, explain
from probelight.methods import Attention
from tests.support.architectures import TINY, ready
from tests.support.training import Model, small_cnn

METHODS = ["attention", "attention_rollout", "attention_relevance"]


def from_papers(weights, score, query, tokens):
    """`query` is `(batch, tokens)`, and `tokens` picks and shapes those that are shown."""
    eye = torch.eye(weights[0].shape[-1])
    gradients = torch.autograd.grad(score.sum(), weights)
    rollout = reduce(lambda flow, one: (one.mean(1) + eye) / 2 @ flow, weights, eye)
    relevance = eye
    for one, gradient in zip(weights, gradients, strict=True):
        relevance = relevance + (one * gradient).relu().mean(1) @ relevance
    read = query[:, None] / query.sum(1)[:, None, None]
    maps = [(read[:, None] @ weights[-1])[:, :, 0], (read @ rollout)[:, 0], (read @ (relevance - eye))[:, 0]]
    return {name: tokens(found.detach()) for name, found in zip(METHODS, maps, strict=True)}


def assert_matches(model, inputs, expected):
    for name, found in explain(model, inputs, METHODS, target=1, chunk_size=2).items():
        assert_close(found.values, expected[name], rtol=1e-3, atol=1e-4 * float(expected[name].max()))


def first_token(count):
    return torch.eye(count)[:1].expand(3, -1)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_hugging_face_vit(implementation):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=(32, 48), initializer_range=0.2, **TINY)).eval()
    images = torch.randn(3, 3, 32, 48)
    model.set_attn_implementation("eager")
    output = model(images, output_attentions=True)
    expected = from_papers(
        output.attentions, output.logits[:, 1], first_token(7), lambda x: x[..., 1:].unflatten(-1, (2, 3))
    )
    model.set_attn_implementation(implementation)
    assert_matches(model, images, expected)
    assert model.config._attn_implementation == implementation


@pytest.mark.parametrize("causal", [False, True])
def test_hugging_face_text_models_with_padding(causal):
    if causal:
        config = hf.LlamaConfig(vocab_size=20, pad_token_id=0, num_key_value_heads=2, initializer_range=0.2, **TINY)
    else:
        config = hf.BertConfig(vocab_size=20, initializer_range=0.2, **TINY)
    model = hf.AutoModelForSequenceClassification.from_config(config).eval()
    mask = torch.arange(6) < torch.tensor([[6], [3], [4]])
    inputs, eager = (
        {"input_ids": torch.randint(1, 20, (3, 6)) * mask, "attention_mask": mask.long()},
        copy.deepcopy(model),
    )
    eager.set_attn_implementation("eager")
    output = eager(**inputs, output_attentions=True)
    query = torch.eye(6)[mask.sum(1) - 1] if causal else first_token(6)
    assert_matches(model, inputs, from_papers(output.attentions, output.logits[:, 1], query, lambda x: x))


@pytest.mark.parametrize("pool", ["token", "avg"])
def test_timm_with_fused_attention(pool):
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=(32, 48), global_pool=pool).eval()
    images, unfused, weights = torch.randn(3, 3, 32, 48), copy.deepcopy(model), []
    for block in unfused.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, output: weights.append(output))
    score, query = unfused(images)[:, 1], first_token(7) if pool == "token" else 1 - first_token(7)
    assert_matches(model, images, from_papers(weights, score, query, lambda x: x[..., 1:].unflatten(-1, (2, 3))))
    assert model.blocks[0].attn.fused_attn
    first = explain(model, images, [Attention("blocks.0", head=2), Attention(0, name="by number")])
    assert_close(first["attention"].values, first["by number"].values)
    assert_close(first["attention"].heatmap.mean((1, 2)), first["attention"].values[:, 2].mean((1, 2)))


def last_weights(attention, model, *inputs):
    calls = []
    attention.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    model(*inputs)
    args, kwargs = calls[0]
    return attention(*args, **kwargs | {"need_weights": True, "average_attn_weights": False})[1].detach()


def test_torchvision_vit_even_with_its_head_of_zeros():
    model, images = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32).eval(), torch.randn(3, 3, 32, 32)
    found = explain(model, images, "attention")["attention"]
    expected = last_weights(model.encoder.layers[-1].self_attention, model, images)
    assert_close(found.values, expected[:, :, 0, 1:].unflatten(-1, (4, 4)))


def test_multihead_attention_with_a_padding_mask():
    def run(m, ids):
        encoded = m.encoder(m.words(ids).transpose(0, 1), src_key_padding_mask=ids == 0)
        return m.head((encoded * (ids.T != 0)[..., None]).sum(0))

    parts = {"words": nn.Embedding(9, 8, padding_idx=0), "encoder": nn.TransformerEncoderLayer(8, 2, 16)}
    model, ids = Model(run, **parts, head=nn.Linear(8, 2)).eval(), torch.tensor([[1, 2, 3, 0, 0], [4, 5, 6, 7, 8]])
    found, weights = explain(model, ids, "attention")["attention"], last_weights(model.encoder.self_attn, model, ids)
    assert_close(found.values, torch.stack([weights[0, :, :3].mean(1), weights[1].mean(1)]))


def test_what_cannot_be_right_is_refused():
    with pytest.raises(ProbelightError, match="No attention"):
        explain(small_cnn(), torch.rand(2, 3, 8, 8), "attention")
    with pytest.raises(ProbelightError, match="within windows"):
        explain(*ready("timm swin_tiny_patch4_window7_224"), "attention_rollout")
    with pytest.raises(ProbelightError, match="none of this model's 2 attention layers"):
        explain(*ready("transformers ViT"), Attention(2))


def test_a_text_model_with_a_class_token_gets_attention_relevance_by_default():
    def read(pool):
        parts = {"words": nn.Embedding(9, 8), "block": nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)}
        model = Model(lambda m, ids: m.head(pool(m.block(m.words(ids)))), head=nn.Linear(8, 2), **parts)
        return list(explain(model, torch.randint(9, (2, 6))))

    assert read(lambda tokens: tokens[:, 0]) == ["saliency", "shap", "attention_relevance"]
    assert read(lambda tokens: tokens.mean(1)) == ["saliency", "shap"]
