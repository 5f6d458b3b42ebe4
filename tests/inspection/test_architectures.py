"""Stock models, with default arguments."""

import pytest
import timm
import torch
import transformers as hf
from torch.testing import assert_close

from probelight import Attribution, explain
from probelight.inspection.trace import first_activation
from probelight.methods import GradCAM
from tests.support.architectures import ARCHITECTURES, ready
from tests.support.photos import ESPRESSO, TABBY, normalised, photos, resized

SWEEP = [pytest.param(name, marks=[] if one.quick else [pytest.mark.slow]) for name, one in ARCHITECTURES.items()]


@pytest.mark.parametrize("name", SWEEP)
def test_default_methods_work(name):
    model, images = ready(name)
    maps = explain(model, images)
    has_own_token = any(weight.endswith(("cls_token", "class_token", "reg_token")) for weight in model.state_dict())
    chains = not any(family in name for family in ("cait", "pit", "xcit", "Cvt"))  # their layers' tokens differ
    assert list(maps) == ["gradcam", "saliency", "shap", *["attention_relevance"] * (has_own_token and chains)]
    assert maps["gradcam"].values.shape[1:] == ARCHITECTURES[name].grid
    for method, found in maps.items():
        assert found.heatmap.shape == (2, *images.shape[2:])
        assert found.heatmap.isfinite().all(), method
        assert found.heatmap.flatten(1).std(1).max() > 1e-3 * found.heatmap.mean(), method


class Features(GradCAM):
    def attribute(self, passes, needs):
        return Attribution(passes.shared.layers[needs.layer].activation, passes.inputs[:, 0], layer=needs.layer.name)


@pytest.mark.parametrize("name", SWEEP)
def test_the_layers_grid_is_the_right_way_round(name):
    """Feature maps must be taken as they are. Where the layer has tokens, or its channels last, a change at the
    image's top, bottom, left or right must move the features on that side."""
    model, images = ready(name)
    # A random deep net is chaotic: only a tiny change stays in its place.
    model, images = model.double(), images[:1].double().repeat(5, 1, 1, 1)
    height, width = (length // 4 for length in images.shape[2:])
    for side in (images[1, :, :height], images[2, :, -height:], images[3, ..., :width], images[4, ..., -width:]):
        side += 1e-9 * torch.randn_like(side)
    found, outputs = explain(model, images, Features())["gradcam"], []
    model.get_submodule(found.layer).register_forward_hook(
        lambda _, __, x: outputs.append(first_activation(x)[1].clone())
    )
    with torch.no_grad():
        model(images)
    features = found.values
    if outputs[-1].shape == features.shape:
        assert_close(features, outputs[-1])
        return
    change = (features[1:] - features[0]).norm(dim=1)
    change /= change.sum((1, 2), keepdim=True)
    down, across = (change.sum(3 - axis) @ torch.linspace(0, 1, change.shape[axis]).double() for axis in (1, 2))
    assert down[1] - down[0] > abs(across[1] - across[0])
    assert across[3] - across[2] > abs(down[3] - down[2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "vit"])
@pytest.mark.parametrize("cat_side", [0, 1])
def test_each_class_lands_on_its_own_object(name, cat_side):
    cat, coffee = (
        resized(photos()["chelsea"][:, :, 110:350], (224, 112)),
        resized(photos()["coffee"][:, :, 150:430], (224, 112)),
    )
    photo = torch.cat([coffee, cat] if cat_side else [cat, coffee], 2)[None].repeat(2, 1, 1, 1)
    if name == "vit":
        model, photo = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), photo * 2 - 1
    else:
        model, photo = timm.create_model("resnet50.a1_in1k", pretrained=True), normalised(photo)
    heatmap = explain(model, photo, "gradcam", target=[TABBY, ESPRESSO])["gradcam"].heatmap
    halves = torch.stack([half.sum((1, 2)) for half in heatmap.chunk(2, 2)], 1)
    shares = halves / halves.sum(1, keepdim=True)
    assert shares[0, cat_side] > 0.75
    assert shares[1, 1 - cat_side] > 0.75


@pytest.mark.slow
def test_sentiment_words_come_top():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(name),
        hf.AutoModelForSequenceClassification.from_pretrained(name),
    )
    sentences = {
        "wonderful": "the film that we saw on tuesday was wonderful",
        "terrible": "the script from the two brothers is terrible",
        "boring": "i found the second half of this movie boring",
    }
    encoding = tokenizer(list(sentences.values()), padding=True, return_tensors="pt")
    special = torch.isin(encoding["input_ids"], torch.tensor(tokenizer.all_special_ids))
    maps = explain(model, encoding)
    assert list(maps) == ["saliency", "shap", "attention_relevance"]
    for found in maps.values():
        top = encoding["input_ids"].gather(1, found.heatmap.masked_fill(special, 0).argmax(1, keepdim=True))[:, 0]
        assert tokenizer.convert_ids_to_tokens(top) == list(sentences)
        assert_close(found.mask, encoding["attention_mask"].bool())
