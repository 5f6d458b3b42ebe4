"""Several inputs, tables of columns, pairs, tokens, forecasts, sound, windows and bags, against plain autograd."""

import itertools
import weakref

import numpy as np
import pytest
import torch
import transformers as hf
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import StackDataset, TensorDataset

from probelight import ExplanationMonitor, Probe, ProbelightError, explain, load_history
from probelight.methods import GradientSHAP, IntegratedGradients
from probelight.metrics import Deletion
from probelight.output.pictures.sheets import Sheets
from probelight.output.pictures.tiles.volumes import VolumeTiles
from tests.support.logs import pixels, read_tensorboard
from tests.support.training import Model, loader, module_with, small_cnn, trainer

COUNT, PROBE = 12, 4
Y = torch.arange(COUNT) % 3
BERT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def mlp(inputs, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def watched(step, data, batch_size=6, methods=None, options=None, **parts):
    """The monitor after a validation with its default methods, which has also drawn its pictures."""
    monitor = ExplanationMonitor(methods, Probe(indices=range(PROBE)), on_error="raise", **options or {})
    monitor.trainer = trainer(monitor, logger=TensorBoardLogger("logs", version=0))
    monitor.trainer.validate(module_with(step, **parts).eval(), loader(data, batch_size), verbose=False)
    return monitor


def gradients(score, *inputs):
    inputs = [x[:PROBE].detach().clone().requires_grad_() for x in inputs]
    found = torch.autograd.grad(score(*inputs).sum(), inputs)
    assert all(x.any() for x in found)
    return found if len(found) > 1 else found[0]


def of_labels(logits, labels=Y):
    return logits.gather(1, labels[: len(logits), None])


def overview():
    """Its pixels' colours."""
    picture = read_tensorboard("logs/lightning_logs/version_0").Images("xai/overview")[0]
    return torch.tensor(np.array(pixels(picture.encoded_image_string))).view(-1, 3).long()


def padded_texts(length=9):
    mask = (torch.arange(length) < length - torch.arange(COUNT)[:, None] % 3).long()
    return torch.randint(1, 50, (COUNT, length)) * mask, mask


def hugging_face(net, **fields):
    maps = watched(lambda m, batch: m.net(**batch).loss, StackDataset(**fields), net=net.eval()).latest
    assert not [key for key in maps if "/" in key]
    return maps["saliency"]


@pytest.mark.parametrize("side", [16, 72], ids=["on the inputs", "at a layer"])
def test_every_input_gets_its_part_of_one_sum(side):
    words, cnn, dense = nn.Embedding(20, 3), small_cnn(outputs=3), nn.Linear(5, 3)
    net = Model(
        lambda m, x: m.cnn(x["image"]) + m.dense(x["meta"]) + m.words(x["note"]).mean(1),
        cnn=cnn,
        dense=dense,
        words=words,
    )
    data = StackDataset(
        image=torch.randn(COUNT, 3, side, side), meta=torch.randn(COUNT, 5), note=torch.randint(20, (COUNT, 7)), y=Y
    )
    image, meta, note = (data.datasets[name] for name in ("image", "meta", "note"))

    def step(m, batch):
        F.cross_entropy(m.cnn(batch["image"]) + m.dense(batch["meta"]) + m.words(batch["note"]).mean(1), batch["y"])

    monitor = watched(step, data, options={"save_dir": "maps"}, **dict(net.named_children()))
    maps, logged = monitor.latest, monitor.trainer.callback_metrics
    assert_close(maps["saliency"].values, gradients(lambda x: of_labels(cnn(x)), image))
    assert_close(maps["saliency/meta"].values, dense.weight[Y[:PROBE]].detach())
    assert (maps["shap"].layer is None, maps["shap/meta"].input, maps["shap/note"].input) == (
        side == 16,
        "meta",
        "note",
    )
    assert_close(maps["shap/meta"].values, dense.weight[Y[:PROBE]].detach() * (meta[:PROBE] - meta[PROBE:].mean(0)))
    with torch.no_grad():
        parts = {"image": cnn(image), "meta": dense(meta), "note": words(note).mean(1)}
    sizes = {name: of_labels(x[:PROBE] - x[PROBE:].mean(0)).abs().mean() for name, x in parts.items()}
    for name, size in sizes.items():
        assert logged[f"xai/inputs/{name}/share"] == pytest.approx(float(size / sum(sizes.values())), abs=0.01)
    assert "xai/shap/meta/heatmaps" in read_tensorboard("logs/lightning_logs/version_0").Tags()["images"]
    assert_close(load_history("maps")[0].attributions["shap/note"].values, maps["shap/note"].values)


def test_inputs_that_interact_share_the_change_and_one_can_still_be_picked():
    class Product(nn.Module):
        def forward(self, first, second):
            return (first[:, :2] * second).repeat(1, 2)[:, :3]

    first, second = torch.randn(4, 3), torch.randn(4, 2)
    maps = explain(Product(), (first, second), [IntegratedGradients(4), "input_x_gradient"], target=0)
    product = first[:, 0] * second[:, 0]
    assert_close(maps["integrated_gradients"].values.sum(1), product / 2)
    assert_close(maps["integrated_gradients/second"].values.sum(1), product / 2)
    assert_close(maps["input_x_gradient/second"].values.sum(1), product)
    alone = explain(Product(), (first, second), GradientSHAP(4), target=0, input="second")
    assert list(alone) == ["shap"]
    assert_close(alone["shap"].values.sum(1), product)


def test_a_mapping_of_columns_is_one_table_with_their_names():
    names, rows, body = ["age", "dose", "pulse"], torch.randn(COUNT, 3), mlp(3)
    net = Model(lambda m, x: m.body(torch.stack([x[name] for name in names], 1)), body=body)
    data = StackDataset(**dict(zip(names, rows.T, strict=True)), y=Y)
    monitor = watched(lambda m, b: F.cross_entropy(m.net(b), b["y"]), data, options={"save_dir": "maps"}, net=net)
    assert_close(monitor.latest["saliency"].values, gradients(lambda x: of_labels(body(x)), rows))
    assert monitor.latest.keys() == {"saliency", "shap"}
    assert load_history("maps")[0].annotated("").naming.features == names


@pytest.mark.parametrize("shared", [False, True], ids=["an embedding for each", "one with offsets"])
def test_categories_join_the_table_at_their_embeddings(shared):
    numbers, categories = torch.randn(COUNT, 3), torch.randint(5, (COUNT, 2))
    tables, body = nn.ModuleList([nn.Embedding(10, 4), nn.Embedding(5, 4)]), mlp(11)

    def embedded(ids):
        return (
            tables[0](ids + torch.tensor([0, 5]))
            if shared
            else torch.stack([x(y) for x, y in zip(tables, ids.T, strict=True)], 1)
        )

    def logits(numbers, vectors):
        return body(torch.cat([numbers, vectors.flatten(1)], 1))

    net = Model(lambda _, x: logits(x["cont"], embedded(x["kind"])), tables=tables, body=body)
    data, options = StackDataset(cont=numbers, kind=categories, y=Y), {"feature_names": list("abc"), "save_dir": "maps"}
    maps = watched(lambda m, b: F.cross_entropy(m.net(b), b["y"]), data, options=options, net=net).latest
    by_number, by_vector = gradients(lambda *x: of_labels(logits(*x)), numbers, embedded(categories))
    assert_close(maps["saliency"].values, torch.cat([F.pad(by_number[..., None], (0, 3)), by_vector], 1))
    assert maps["shap"].heatmap.shape == (PROBE, 5)
    assert maps["shap"].completeness_error.median() < 0.1
    assert load_history("maps")[0].annotated("").naming.features == ["a", "b", "c", "kind 0", "kind 1"]


def contrast(first, second):
    return F.cross_entropy(10 * F.normalize(first) @ F.normalize(second).T, torch.arange(len(first)))


def over_all_views(vectors):
    vectors = F.normalize(vectors)
    return F.cross_entropy(
        vectors @ vectors.T - 9 * torch.eye(len(vectors)), torch.arange(len(vectors)).roll(len(vectors) // 2)
    )


PAIR_LOSSES = {
    "two towers": lambda m, b: contrast(m.net(b[0]), m.other(b[1])),
    "two calls": lambda m, b: over_all_views(torch.cat([m.net(b[0]), m.net(b[1])])),
    "joined views": lambda m, b: over_all_views(m.net(torch.cat([b[0], b[1]]))),
    "pairs": lambda m, b: F.cosine_embedding_loss(m.net(b[0]), m.net(b[1]), torch.ones(len(b[0]))),
    "triplets": lambda m, b: F.triplet_margin_loss(m.net(b[0]), m.net(b[1]), m.net(b[2])),
}


@pytest.mark.parametrize("name", PAIR_LOSSES)
def test_an_embedding_explains_the_similarity_to_its_own_partner(name):
    net, other, views = small_cnn(outputs=8), small_cnn(outputs=8), torch.randn(3, COUNT, 3, 10, 10)
    found = watched(PAIR_LOSSES[name], TensorDataset(*views), net=net, other=other).latest["saliency"]
    partners = (other if name == "two towers" else net)(views[1, :PROBE]).detach()
    assert_close(found.values, gradients(lambda x: F.cosine_similarity(net(x), partners), views[0]))
    assert_close(found.prediction, F.cosine_similarity(net(views[0, :PROBE]), partners).detach())


def test_clip_explains_the_image_for_its_own_text():
    vision = {"image_size": 16, "patch_size": 8} | {key: BERT[key] for key in BERT if key != "vocab_size"}
    text = BERT | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    net = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)).eval()
    images, ids = torch.randn(COUNT, 3, 16, 16), torch.randint(3, 50, (COUNT, 5))
    data = StackDataset(pixel_values=images, input_ids=ids)
    maps = watched(lambda m, b: m.net(**b, return_loss=True).loss, data, methods="saliency", net=net).latest
    expected = gradients(lambda x: net(ids[:PROBE], x).logits_per_image.diag() / net.logit_scale.exp(), images)
    assert_close(maps["saliency"].values, expected)


def own_language_loss(m, batch):
    logits = m.net(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    F.cross_entropy(logits[:, :-1].reshape(-1, 50), batch["labels"][:, 1:].reshape(-1))


@pytest.mark.parametrize("way", ["its own loss", "the step's loss", "explain", "explain without labels"])
def test_a_causal_language_model_is_explained_at_its_last_real_token(way):
    config = hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    net, (ids, mask) = hf.GPT2LMHeadModel(config).eval(), padded_texts()
    fields, rows, last = (
        {"input_ids": ids, "attention_mask": mask, "labels": ids},
        range(PROBE),
        mask.sum(1)[:PROBE] - 1,
    )
    position, token = last - 1, ids[rows, last]
    if way == "its own loss":
        found = hugging_face(net, **fields)
    elif way == "the step's loss":
        found = watched(own_language_loss, StackDataset(**fields), net=net).latest["saliency"]
    else:
        given = {name: x[:PROBE] for name, x in fields.items() if name != "labels" or way == "explain"}
        found = explain(net, given, "saliency")["saliency"]

    def logits(vectors):
        return net(inputs_embeds=vectors, attention_mask=mask[:PROBE]).logits

    if way == "explain without labels":
        position, token = last, logits(net.transformer.wte(ids[:PROBE]))[rows, last].argmax(1)
    assert torch.equal(found.target, token)
    assert_close(found.values, gradients(lambda x: logits(x)[rows, position, token], net.transformer.wte(ids)))


@pytest.mark.parametrize(
    ("kind", "options", "position"),
    [(hf.BertForMaskedLM, {}, 5), (hf.BertForTokenClassification, {"num_labels": 4}, 3)],
)
def test_a_masked_model_is_explained_at_its_last_label_and_a_tagger_at_its_first_tag(kind, options, position):
    net, (ids, mask) = kind(hf.BertConfig(**BERT, **options)), padded_texts()
    labels = torch.tensor([-100, 0, 0, 2, -100, 1, -100, -100, -100]).repeat(COUNT, 1)
    found = hugging_face(net, input_ids=ids, attention_mask=mask, labels=labels)
    vectors, label = net.get_input_embeddings()(ids), labels[0, position]
    expected = gradients(
        lambda x: net(inputs_embeds=x, attention_mask=mask[:PROBE]).logits[:, position, label], vectors
    )
    assert_close(found.values, expected)
    assert (overview() == torch.tensor([0, 170, 70])).all(1).any()  # the frame of the explained token


def test_an_answer_is_explained_by_both_its_ends():
    net, (ids, mask) = hf.BertForQuestionAnswering(hf.BertConfig(**BERT)), padded_texts()
    found = hugging_face(net, input_ids=ids, attention_mask=mask, start_positions=Y, end_positions=Y + 2)

    def score(vectors):
        output = net(inputs_embeds=vectors, attention_mask=mask[:PROBE])
        return of_labels(output.start_logits) + of_labels(output.end_logits, Y + 2)

    assert_close(found.values, gradients(score, net.get_input_embeddings()(ids)))


def test_multiple_choice_explains_the_right_one():
    net, ids = hf.BertForMultipleChoice(hf.BertConfig(**BERT)), torch.randint(1, 50, (COUNT, 3, 5))
    found = hugging_face(net, input_ids=ids, attention_mask=torch.ones_like(ids), labels=Y)
    expected = gradients(lambda x: of_labels(net(inputs_embeds=x).logits), net.get_input_embeddings()(ids))
    assert_close(found.values, expected.flatten(1, 2))


def test_a_forecast_is_named_and_drawn_after_its_history():
    net, past, future = nn.Sequential(nn.Flatten(), mlp(72, 18), nn.Unflatten(1, (6, 3))), *torch.randn(2, COUNT, 24, 3)
    options = {"feature_names": ["load", "wind", "price"], "target": 2, "save_dir": "maps"}
    monitor = watched(
        lambda m, b: F.mse_loss(m.net(b[0]), b[1]), TensorDataset(past, future[:, :6]), options=options, net=net
    )
    assert_close(monitor.latest["saliency"].values, gradients(lambda x: net(x)[..., 2], past))
    shown = load_history("maps")[0].annotated("")
    assert shown.explained() == "price"
    assert_close(shown.outcome.series, torch.stack([net(past)[..., 2].detach(), future[:, :6, 2]], 1)[:PROBE])
    assert (overview() - torch.tensor([230, 110, 0])).abs().sum(1).min() < 9


def spectrogram(waves):
    return torch.stft(waves, 32, 8, window=torch.hann_window(32), return_complex=True).abs().log1p()


@pytest.mark.parametrize("form", ["image", "time first", "channels"])
def test_a_spectrogram_made_in_the_model_is_explained_and_drawn_upright(form):
    shaped = {"image": lambda x: x[:, None], "time first": lambda x: x.mT[:, None], "channels": lambda x: x}[form]
    body = (
        small_cnn(1, 3)
        if form != "channels"
        else nn.Sequential(nn.Conv1d(17, 3, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    )
    net = Model(lambda m, x: m.body(shaped(spectrogram(x))), body=body)
    waves = (0.4 * torch.arange(512)).sin() + 0.01 * torch.randn(COUNT, 512)  # a low tone
    step, data = lambda m, b: F.cross_entropy(m.net(b[0]), b[1]), TensorDataset(waves, Y)
    maps = watched(step, data, options={"save_dir": "maps"}, net=net).latest
    assert_close(maps["saliency"].values, gradients(lambda x: of_labels(body(x)), shaped(spectrogram(waves))))
    tile = Sheets(load_history("maps")[0].annotated(""), maps, "").inputs[0]
    assert np.asarray(tile).mean((1, 2)).argmax() > 0.75 * tile.height
    assert Deletion(2)(maps["saliency"], net, waves[:PROBE]).isfinite()
    assert explain(net, waves, "saliency", input="x")["saliency"].values.shape == waves.shape


def stitched(net, volumes):
    total, count = volumes.new_zeros(len(volumes), 2, *volumes.shape[2:]), volumes.new_zeros(volumes.shape[2:])
    for corner in itertools.product(*(range(0, size - 5, 3) for size in volumes.shape[2:])):
        window = tuple(slice(start, start + 6) for start in corner)
        total[(..., *window)] += torch.cat([net(one[None][(..., *window)]) for one in volumes])
        count[window] += 1
    return total / count


@pytest.mark.parametrize("batch_size", [1, 3])
def test_sliding_windows_are_stitched_and_keep_one_windows_activations(batch_size):
    def step(m, batch):
        probabilities = stitched(m.net, batch[0]).softmax(1)[:, 1]
        return 1 - 2 * (probabilities * batch[1]).sum() / (probabilities.sum() + batch[1].sum())

    net, kept = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv3d(4, 2, 1)), weakref.WeakSet()
    volumes, masks, most = torch.randn(COUNT, 1, 9, 9, 6), torch.zeros(COUNT, 9, 9, 6), []
    masks[:, :3, 5:, 4:] = 1

    def count_graphs(_, __, output):
        if output.requires_grad:
            output.grad_fn.metadata["token"] = token = nn.Identity()
            kept.add(token)
            most.append(len(kept))

    net[1].register_forward_hook(count_graphs)
    options = {"save_dir": "maps", "faithfulness": False}
    maps = watched(step, TensorDataset(volumes, masks), batch_size, "saliency", options, net=net).latest
    assert max(most) == 1
    assert_close(maps["saliency"].values, gradients(lambda x: stitched(net, x)[:, 1] * masks[:PROBE], volumes))
    assert VolumeTiles(load_history("maps")[0].annotated(""), maps.values()).chosen.unique().tolist() == [4, 5]


def test_a_bag_in_a_batch_of_one_shows_its_deciding_instance():
    net, bags = small_cnn(outputs=3), torch.randn(COUNT, 20, 3, 8, 8)

    def step(m, batch):
        F.cross_entropy(m.net(batch[0].squeeze(0)).amax(0, keepdim=True), batch[1])

    maps = watched(step, TensorDataset(bags, Y), 1, "saliency", {"save_dir": "maps"}, net=net).latest
    assert_close(
        maps["saliency"].values, gradients(lambda x: of_labels(torch.stack([net(bag).amax(0) for bag in x])), bags)
    )
    chosen = VolumeTiles(load_history("maps")[0].annotated(""), maps.values()).chosen
    assert all(net(bag)[:, label].argmax() in own for bag, label, own in zip(bags, Y, chosen, strict=False))


def test_graphs_and_complex_inputs_are_refused_by_name():
    with pytest.raises(ProbelightError, match="is a graph"):
        explain(Model(lambda _, x: x["x"]), {"x": torch.randn(4, 3), "edge_index": torch.zeros(2, 5).long()})
    with pytest.raises(ProbelightError, match=r"is complex.*view_as_real"):
        explain(Model(lambda m, x: m.head(x.abs()), head=mlp(3)), torch.randn(4, 3, dtype=torch.cfloat))


def test_bags_of_any_length_are_all_explained():
    net, bags = mlp(6), [torch.randn(3 + row % 5, 6) for row in range(COUNT)]

    def logits(bag):
        return (net(bag) * net(bag)[:, :1].softmax(0)).sum(0, keepdim=True)

    maps = watched(
        lambda m, b: F.cross_entropy(logits(b[0][0]), b[1]), list(zip(bags, Y, strict=True)), 1, net=net
    ).latest
    assert sorted(maps["saliency"].index.tolist()) == list(range(PROBE))
    for values, mask, row in zip(maps["saliency"].values, maps["shap"].mask, maps["saliency"].index, strict=True):
        assert mask.sum() == len(bags[row])
        assert_close(values[mask], gradients(lambda x, row=row: logits(x[0])[:, Y[row]], bags[row][None])[0])


@pytest.mark.parametrize("own_forward", [False, True])
def test_sequences_with_time_on_the_first_axis(own_forward):
    def collate(samples):
        sequences, labels = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(sequences), torch.stack(labels)

    net = Model(lambda m, x: m.head(m.rnn(x)[0][-1]), rnn=nn.GRU(2, 5), head=nn.Linear(5, 3))
    sequences, forward = torch.randn(COUNT, 9, 2), (lambda m, batch: m.net(batch[0])) if own_forward else None
    monitor = ExplanationMonitor(probe=Probe(indices=range(PROBE)), forward=forward, on_error="raise")
    module = module_with(lambda m, batch: F.cross_entropy(m.net(batch[0]), batch[1]), net=net)
    trainer(monitor).validate(module, loader(TensorDataset(sequences, Y), 6, collate_fn=collate), verbose=False)
    assert_close(monitor.latest["saliency"].values, gradients(lambda x: of_labels(net(x.transpose(0, 1))), sequences))


def test_one_text_is_no_table_and_equal_categories_keep_their_places():
    net, ids = hf.BertForSequenceClassification(hf.BertConfig(**BERT)).eval(), torch.randint(1, 50, (2, 6))
    alone, together = (explain(net, {"input_ids": x}, "saliency", target=0)["saliency"] for x in (ids[:1], ids))
    assert_close(alone.values, together.values[:1])

    users, items = nn.Embedding(2, 3), nn.Embedding(2, 3)
    net = Model(lambda m, x: 5 * m.items(x["item"]) + m.users(x["user"]), users=users, items=items)
    found = explain(net, dict.fromkeys(["user", "item"], torch.ones(2).long()), "saliency", target=0)["saliency"]
    assert found.values[0, :, 0].tolist() == [1, 5]


def test_a_mask_of_floats_is_no_input_of_its_own():
    class Pooling(nn.Module):
        def forward(self, steps, valid):
            return (steps * valid[..., None]).sum(1)

    steps, valid = torch.randn(4, 6, 3), torch.ones(4, 6).tril(2)
    maps = explain(Pooling(), (steps, valid), IntegratedGradients(2), target=0)
    assert list(maps) == ["integrated_gradients"]
    assert_close(maps["integrated_gradients"].values[..., 0], steps[..., 0] * valid)


def test_a_translation_is_explained_at_its_own_last_token_whatever_the_sources_padding():
    config = hf.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    net, (ids, mask), labels = hf.T5ForConditionalGeneration(config), padded_texts(), torch.randint(1, 50, (COUNT, 9))
    found = hugging_face(net, input_ids=ids, attention_mask=mask, labels=labels)

    def score(vectors):
        return of_labels(
            net(inputs_embeds=vectors, attention_mask=mask[:PROBE], labels=labels[:PROBE]).logits[:, -1], labels[:, -1]
        )

    assert_close(found.values, gradients(score, net.shared(ids)))


def test_a_model_that_mixes_a_batch_of_two_is_still_refused():
    net = Model(lambda m, x: m.head(x - x.mean(0)), head=mlp(4))
    with pytest.raises(ProbelightError, match="does not give the scores"):
        watched(lambda m, b: F.cross_entropy(m.net(b[0]), b[1]), TensorDataset(torch.randn(COUNT, 4), Y), 2, net=net)
