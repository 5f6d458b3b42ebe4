"""Stock architectures with random weights, each with an input that is not square where it allows one."""

from dataclasses import dataclass
from functools import partial

import timm
import torch
import torchvision
import transformers as hf

WIDE = (96, 160)


@dataclass
class Architecture:
    build: object
    size: tuple
    grid: tuple
    quick: bool = False


def from_torchvision(name, grid, size=WIDE, quick=False, **options):
    return f"torchvision {name}", Architecture(
        partial(torchvision.models.get_model, name, **options), size, grid, quick
    )


def from_timm(name, grid, size=WIDE, quick=False, **options):
    return f"timm {name}", Architecture(partial(timm.create_model, name, **options), size, grid, quick)


def from_transformers(name, grid, size=WIDE, quick=False, head="ForImageClassification", **options):
    def build():
        return getattr(hf, name + head)(getattr(hf, name + "Config")(num_labels=5, **options))

    return f"transformers {name}", Architecture(build, size, grid, quick)


SQUARE = {"size": (224, 224)}
SIZED = {"img_size": WIDE}
TINY = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
NO_BACKBONE = {"weights_backbone": None}

ARCHITECTURES = dict(
    [
        from_torchvision("resnet18", (3, 5), quick=True),
        from_torchvision("resnext50_32x4d", (3, 5)),
        from_torchvision("alexnet", (5, 9)),
        from_torchvision("vgg11_bn", (6, 10)),
        from_torchvision("squeezenet1_1", (5, 9)),
        from_torchvision("densenet121", (3, 5)),
        from_torchvision("googlenet", (3, 5), init_weights=False),
        from_torchvision("inception_v3", (2, 4), size=(128, 192), init_weights=False, aux_logits=False),
        from_torchvision("mobilenet_v2", (3, 5)),
        from_torchvision("mobilenet_v3_small", (3, 5), quick=True),
        from_torchvision("shufflenet_v2_x0_5", (3, 5)),
        from_torchvision("efficientnet_b0", (3, 5)),
        from_torchvision("regnet_y_400mf", (3, 5)),
        from_torchvision("mnasnet0_5", (3, 5)),
        from_torchvision("convnext_tiny", (3, 5)),
        from_torchvision("swin_t", (3, 5)),
        from_torchvision("swin_v2_t", (3, 5)),
        from_torchvision("vit_b_32", (7, 7), **SQUARE),
        from_torchvision("maxvit_t", (7, 7), **SQUARE),
        from_torchvision("fcn_resnet50", (12, 20), **NO_BACKBONE),
        from_torchvision("deeplabv3_mobilenet_v3_large", (6, 10), **NO_BACKBONE),
        from_torchvision("lraspp_mobilenet_v3_large", (6, 10), quick=True, **NO_BACKBONE),
        from_timm("convnext_atto", (3, 5), quick=True),
        from_timm("ghostnet_050", (3, 5)),
        from_timm("nf_regnet_b0", (3, 5)),
        from_timm("hrnet_w18_small", (3, 5)),
        from_timm("repvgg_a0", (3, 5)),
        from_timm("vit_tiny_patch16_224", (6, 10), quick=True, depth=2, **SIZED),
        from_timm("deit_tiny_distilled_patch16_224", (6, 10), quick=True, depth=2, **SIZED),
        from_timm(
            "vit_small_patch14_reg4_dinov2", (6, 10), (84, 140), True, img_size=(84, 140), num_classes=5, depth=2
        ),
        from_timm("vit_wee_patch16_reg1_gap_256", (6, 10), **SIZED),
        from_timm("vit_tiny_r_s16_p8_224", (3, 5), depth=2, **SIZED),
        from_timm("eva02_tiny_patch14_224", (6, 10), (84, 140), img_size=(84, 140), num_classes=5),
        from_timm("beit_base_patch16_224", (6, 10), depth=2, **SIZED),
        from_timm("cait_xxs24_224", (6, 10), depth=2, **SIZED),
        from_timm("xcit_nano_12_p16_224", (6, 10)),
        from_timm("pit_ti_224", (3, 5), **SIZED),
        from_timm("swin_tiny_patch4_window7_224", (3, 5), quick=True, depths=(1, 1, 1, 1), **SIZED),
        from_timm("pvt_v2_b0", (3, 5)),
        from_timm("poolformer_s12", (3, 5)),
        from_timm("mobilevit_xxs", (3, 5)),
        from_timm("levit_128s", (4, 4), **SQUARE),
        from_timm("coatnet_nano_rw_224", (7, 7), **SQUARE),
        from_timm("mixer_s32_224", (3, 5), **SIZED),
        from_timm("mambaout_femto", (3, 5)),
        from_transformers("ViT", (6, 10), quick=True, image_size=WIDE, **TINY),
        from_transformers("DeiT", (6, 10), image_size=WIDE, **TINY),
        from_transformers("Dinov2", (6, 10), (84, 140), **TINY),
        from_transformers("Dinov2WithRegisters", (6, 10), patch_size=16, **TINY),
        from_transformers("Swin", (7, 14), (224, 448), True, embed_dim=24, depths=[1, 1, 1, 1]),
        from_transformers("ResNet", (3, 5), depths=[1, 1, 1, 1]),
        from_transformers("ConvNext", (3, 5), depths=[1, 1, 1, 1]),
        from_transformers("Cvt", (6, 10)),
        from_transformers("Segformer", (3, 5), head="ForSemanticSegmentation"),
    ]
)


def ready(name):
    """The model with every weight in use and its BatchNorms calibrated, as after some training, and two inputs."""
    architecture = ARCHITECTURES[name]
    model, images = architecture.build(), torch.randn(4, 3, *architecture.size)
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    for part in model.modules():
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm):
            part.momentum = 1.0
    with torch.no_grad():
        model(images)
    return model.eval(), images[:2]
