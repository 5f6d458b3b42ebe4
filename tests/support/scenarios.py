"""Training set-ups in which a careless callback changes the run. Each returns arguments for `fit`."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from lightning.pytorch.callbacks import BaseFinetuning, WeightAveraging
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Subset

from tests.support.training import Classifier, Images, Model, loader, small_cnn

SCENARIOS = {}


def scenario(build):
    SCENARIOS[build.__name__] = build
    return build


for name, options in {
    "dropout_and_batchnorm": {},
    "validation_inside_accumulation": {"accumulate_grad_batches": 4, "val_check_interval": 2},
    "bf16_mixed": {"precision": "bf16-mixed"},
    "bf16_true": {"precision": "bf16-true"},
    "double": {"precision": "64-true"},
    "detect_anomaly": {"detect_anomaly": True},
    "deterministic": {"deterministic": True},
    "no_sanity_check": {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2},
}.items():
    SCENARIOS[name] = options.copy


def small_transformer():
    def run(m, images):
        return m.head(m.encoder(m.patches(images).flatten(2).mT).mean(1))

    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return Model(run, patches=nn.Conv2d(3, 8, 2, 2), encoder=encoder, head=nn.Linear(8, 4))


@scenario
def transformer():
    return {"model": Classifier(small_transformer())}


def noise():
    return float(torch.rand(())) + np.random.rand() + random.random()


@scenario
def frozen_batchnorm():
    model = Classifier()
    model.net[1].eval()
    return {"model": model}


@scenario
def random_model():
    class Module(Classifier):
        def forward(self, images):
            return self.net(images + 0.1 * noise() + 0.1 * self.own.random())

    model = Module()
    model.own = np.random.default_rng(0)
    return {"model": model}


@scenario
def random_data():
    class Augmented(Images):
        def __getitem__(self, index):
            return self.images[index] + 0.1 * noise() + 0.1 * self.own.random(), self.answers[index]

    dataset = Augmented(96)
    dataset.own = random.Random(0)
    return {"train": loader(Subset(dataset, range(0, 96, 2))), "val": loader(Subset(dataset, range(1, 96, 2)))}


NOISE = random.Random()


def jitter():
    return 0.1 * NOISE.random()


@scenario
def generator_at_the_top_of_a_module():
    class Jittered(Images):
        def __getitem__(self, index):
            return self.images[index] + jitter(), self.answers[index]

    class Module(Classifier):
        def forward(self, images):
            return self.net(images + jitter())

    NOISE.seed(0)
    return {"model": Module(), "train": loader(Jittered()), "val": loader(Jittered())}


@scenario
def installed_helpers():
    """The user's own package is installed, so its classes look like any library's."""

    class Warmup:
        __module__ = "hypothesis"
        calls = 0

    class Tally:
        __module__ = "hypothesis"
        __slots__ = ("samples",)

    class Module(Classifier):
        def forward(self, images):
            self.warmup.calls += 1
            self.tally.samples += len(images)
            return self.net(images + 1e-3 * (self.warmup.calls + self.tally.samples))

    model = Module()
    model.warmup, model.tally = Warmup(), Tally()
    model.tally.samples = 0
    return {"model": model}


@scenario
def recurrent_with_dropout():
    """On CUDA, cuDNN keeps the state of this dropout itself."""

    def run(m, images):
        return m.head(m.rnn(m.patches(images).flatten(2).mT)[0].mean(1))

    rnn = nn.LSTM(6, 8, 2, batch_first=True, dropout=0.5)
    patches = nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.LeakyReLU(0.1))
    return {"model": Classifier(Model(run, patches=patches, rnn=rnn, head=nn.Linear(8, 4)))}


@scenario
def shared_loader_generator():
    generator = torch.Generator().manual_seed(0)
    sampler = torch.utils.data.SubsetRandomSampler(range(40), generator)
    return {"train": loader(shuffle=True, generator=generator), "val": loader(sampler=sampler, generator=generator)}


@scenario
def persistent_workers():
    options = {"num_workers": 1, "persistent_workers": True}
    return {"train": loader(shuffle=True, **options), "val": loader(**options)}


@scenario
def gan():
    class Gan(Classifier):
        automatic_optimization = False

        def __init__(self):
            super().__init__(small_cnn(outputs=4))
            self.generator = nn.Sequential(nn.Linear(5, 360), nn.Unflatten(1, (3, 12, 10)))

        def training_step(self, batch, batch_idx):
            fake = self.generator(torch.randn(8, 5, device=self.device))
            for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
                with self.toggled_optimizer(optimizer):
                    loss = sign * F.softplus(self(fake.detach() if sign > 0 else fake)).mean() + self.loss(batch)
                    self.manual_backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.net, self.generator)]

    return {"model": Gan()}


@scenario
def weight_averaging_first():
    return {"first": [WeightAveraging(avg_fn=get_ema_avg_fn(0.8))]}


@scenario
def weight_averaging_last():
    return {"last": [WeightAveraging(avg_fn=get_ema_avg_fn(0.8))]}


@scenario
def unfrozen_later():
    class Unfreeze(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[:5], train_bn=False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[:5], optimizer)

    class Module(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net[8].parameters(), 0.01)

    return {"model": Module(), "first": [Unfreeze()]}


@scenario
def quantisation_observers():
    net = small_cnn()
    net.insert(3, FakeQuantize())
    return {"model": Classifier(net)}


class Meter:
    total = 0.0


@scenario
def counters_and_caches():
    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.calls, self.sizes, self.cache, self.stats = 0, [], {}, SimpleNamespace(samples=0)
            self.meter, self.counts = Meter(), np.zeros(1)
            self.register_buffer("running", torch.zeros(()))

        def forward(self, images):
            self.calls += 1
            self.counts += 1
            self.meter.total += self.counts[0]
            self.sizes.append(len(images))
            self.stats.samples += len(images)
            self.running.lerp_(images.detach().mean(), 0.1)
            first = self.cache.setdefault("first", images.detach().mean())
            return self.net(
                images
                + first
                + self.running
                + 1e-3 * (self.calls + len(self.sizes) + self.stats.samples + self.meter.total)
            )

    return {"model": Module(), "num_sanity_val_steps": 0}


@scenario
def logging_inside_forward():
    class Module(Classifier):
        def forward(self, images):
            self.log("brightness", images.mean(), on_step=False, on_epoch=True)
            self.logger.log_metrics({"direct": float(images.detach().sum())}, self.global_step)
            return self.net(images)

    return {"model": Module()}


@scenario
def embedding_with_max_norm():
    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.shift = nn.Embedding(48, 3, max_norm=0.5)

        def forward(self, images, ids):
            return self.net(images + self.shift(ids)[..., None, None])

        def loss(self, batch):
            return F.cross_entropy(self(batch["images"], batch["ids"]), batch["label"])

    data = [{"images": image, "label": label, "ids": row} for row, (image, label) in enumerate(Images())]
    return {"model": Module(), "train": loader(data[:8]), "val": loader(data[8:]), "limit_val_batches": 1}


@scenario
def momentum_teacher():
    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.teacher = small_cnn().requires_grad_(False)

        def forward(self, images):
            for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)
            return self.net(images)

    return {"model": Module()}


@scenario
def initialised_by_the_first_batch():
    class ActNorm(nn.Module):
        ready = False

        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(3, 1, 1))

        def forward(self, images):
            if not self.ready:
                self.shift.data -= images.detach().mean((0, 2, 3))[:, None, None]
                self.ready = True
            return images + self.shift

    return {"model": Classifier(nn.Sequential(ActNorm(), *small_cnn())), "num_sanity_val_steps": 0}


@scenario
def weights_in_the_data():
    class Drifting(Images):
        def __getitem__(self, index):
            self.shift.bias.data += 0.01
            return self.images[index] + self.shift.bias.detach(), self.answers[index]

    dataset = Drifting()
    dataset.shift = nn.Linear(1, 1)
    return {"train": loader(dataset), "val": loader(dataset)}


@scenario
def eval_that_edits_weights():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -0.25 if mode else 0.25
                self.merged = not mode
            return super().train(mode)

    net = small_cnn()
    net[8] = Merging(8, 4)
    return {"model": Classifier(net), "num_sanity_val_steps": 0}


@scenario
def lazy_layers():
    net = small_cnn()
    net[8] = nn.LazyLinear(4)
    return {"model": Classifier(net), "num_sanity_val_steps": 0}


@scenario
def compiled_module():
    return {"model": torch.compile(Classifier(), backend="aot_eager")}


@scenario
def compiled_part():
    return {"model": Classifier(torch.compile(small_cnn(), backend="aot_eager"))}


def checkpointed(reentrant):
    class Module(Classifier):
        def forward(self, images):
            return self.net[5:](checkpoint(self.net[1:5], self.net[0](images), use_reentrant=reentrant))

    return {"model": Module()}


SCENARIOS["reentrant_checkpointing"] = lambda: checkpointed(True)
SCENARIOS["checkpointing"] = lambda: checkpointed(False)
