"""Hugging Face's models with random weights. They get the labels, and compute the loss inside."""

import peft
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader, StackDataset

from tests.projects.watching import BATCH, SAMPLES, Tutorial, fit, masks, over_region, picked

WORDS, LENGTH = 50, 9
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def train(model, **fields):
    data = DataLoader(StackDataset(**fields), BATCH, collate_fn=hf.default_data_collator)
    return fit(Tutorial(model.train(), lambda model, batch: model(**batch).loss), data, data)


def texts():
    mask = (torch.arange(LENGTH) < LENGTH - torch.arange(SAMPLES)[:, None] % 3).long()
    return {"input_ids": torch.randint(1, WORDS, (SAMPLES, LENGTH)) * mask, "attention_mask": mask}


def bert(kind, **options):
    return kind(hf.BertConfig(vocab_size=WORDS, **SMALL, **options))


def check_text(model, given, pick, text=None, **expected):
    text = text or texts()
    seen = train(model, labels=given, **text)
    vectors = model.get_input_embeddings()(text["input_ids"])

    def scores(vectors):
        return pick(model(inputs_embeds=vectors, attention_mask=text["attention_mask"]).logits)

    seen.assert_explains(vectors, scores, layer=None, **expected)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "gradient checkpointing"])
def test_text_classification(checkpointing):
    model, y = bert(hf.BertForSequenceClassification, num_labels=3), torch.arange(SAMPLES) % 3
    if checkpointing:
        model.gradient_checkpointing_enable()
    check_text(model, y, lambda logits: picked(logits, y), task="multiclass", labels=y)


def test_text_regression():
    model, y = bert(hf.BertForSequenceClassification, num_labels=1), (torch.arange(SAMPLES) % 2).float()
    check_text(model, y, lambda value: value, task="regression", labels=y)


def test_text_with_several_labels():
    model, first = bert(hf.BertForSequenceClassification, num_labels=4), torch.arange(SAMPLES) % 4
    given = (torch.arange(4) >= first[:, None]).float()
    check_text(model, given, lambda logits: picked(logits, first), task="multilabel", labels=first)


def test_token_classification():
    text = texts()
    tags = torch.randint(4, (SAMPLES, LENGTH)).masked_fill(text["attention_mask"] == 0, -100)
    tags[:, :3] = torch.tensor([-100, 0, 2])
    model, y = bert(hf.BertForTokenClassification, num_labels=4), tags[:, 2]
    check_text(model, tags, lambda logits: logits[:, 2, 2], text, task="tagging", labels=y)


def test_a_causal_language_model():
    config = hf.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    text = texts()
    rows, last, ids = range(SAMPLES), text["attention_mask"].sum(1) - 1, text["input_ids"]
    token = ids[rows, last]
    check_text(hf.GPT2LMHeadModel(config), ids, lambda x: x[rows, last - 1, token], text, task="language", labels=token)


def test_a_lora_fine_tune():
    config = hf.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, init_lora_weights=False)
    model, text = peft.get_peft_model(hf.GPT2LMHeadModel(config), lora), texts()
    rows, last, ids = range(SAMPLES), text["attention_mask"].sum(1) - 1, text["input_ids"]
    token = ids[rows, last]
    check_text(model, ids, lambda x: x[rows, last - 1, token], text, task="language", labels=token)


def test_question_answering():
    model, text, start = bert(hf.BertForQuestionAnswering), texts(), torch.arange(SAMPLES) % 4
    seen = train(model, start_positions=start, end_positions=start + 2, **text)

    def scores(vectors):
        output = model(inputs_embeds=vectors, attention_mask=text["attention_mask"])
        return picked(output.start_logits, start) + picked(output.end_logits, start + 2)

    vectors = model.get_input_embeddings()(text["input_ids"])
    seen.assert_explains(vectors, scores, task="question", labels=start, layer=None)


def test_image_classification():
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, num_labels=3, **SMALL))
    x, y = torch.randn(SAMPLES, 3, 32, 32), torch.arange(SAMPLES) % 3
    seen = train(model, pixel_values=x, labels=y)
    layer = r".*\.1\.layernorm_before"
    seen.assert_explains(x, lambda x: picked(model(x).logits, y), task="multiclass", labels=y, layer=layer)


def test_segmentation_whose_loss_gets_enlarged_logits():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    sizes |= {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [1, 1], "decoder_hidden_size": 8}
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_encoder_blocks=2, num_labels=3, **sizes))
    (mask, y), x = masks(3, 32, 32), torch.randn(SAMPLES, 3, 32, 32)
    seen = train(model, pixel_values=x, labels=mask)

    def scores(x):
        return over_region(torch.nn.functional.interpolate(model(x).logits, 32, mode="bilinear"), mask)

    seen.assert_explains(x, scores, task="segmentation", labels=y, layer=r"model\.segformer\..*")
