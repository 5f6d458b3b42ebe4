"""Whether each method's map lies in the box that it explains: pretrained DETR, on its confident and small boxes."""

import logging

import torch
import transformers as hf
from torchvision.ops import box_convert

from benchmarks.maps.photos import command_line, random_photos
from benchmarks.measuring import print_table
from probelight import explain
from probelight.metrics import MassInside, PointingGame
from tests.support.photos import normalised
from tests.support.training import Model

METHODS = ["gradcam", "layercam", "hirescam", "saliency"]
SIZE, BOXES, LARGEST_AREA = 448, 24, 0.25


def as_detector(detr):
    """DETR with the outputs of torchvision's detectors."""

    def detect(model, images):
        output = model.detr(images)
        scores, labels = output.logits.softmax(-1)[..., :-1].max(-1)
        boxes = box_convert(output.pred_boxes, "cxcywh", "xyxy") * images.shape[-1]
        return [{"boxes": b, "scores": s, "labels": n} for b, s, n in zip(boxes, scores, labels, strict=True)]

    return Model(detect, detr=detr).eval()


@torch.no_grad()
def small_detections(model, images):
    for image in images:
        (found,) = model(image[None])
        score, best = found["scores"].max(0)
        box = found["boxes"][best]
        if score > 0.7 and (box[2:] - box[:2]).prod() < LARGEST_AREA * SIZE**2:
            yield image, box


def main():
    args = command_line(__doc__).parse_args()
    logging.disable(logging.INFO)
    model = as_detector(hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")).to(args.device)
    found = small_detections(model, normalised(random_photos(args.photos, slice(None), SIZE)).to(args.device))
    images, boxes = map(torch.stack, zip(*(pair for _, pair in zip(range(BOXES), found, strict=False)), strict=True))
    maps = explain(model, images, METHODS)
    print(f"{len(boxes)} boxes, which cover {(boxes[:, 2:] - boxes[:, :2]).prod(1).mean() / SIZE**2:.2f} of an image")
    print_table(
        ["Method", "Layer", "Share of the map in the box", "Peak in the box"],
        [[name, x.layer, float(MassInside()(x, boxes)), float(PointingGame()(x, boxes))] for name, x in maps.items()],
    )


if __name__ == "__main__":
    main()
