"""One artifact from the bytes of a photograph of any size to its boxes, with resizing and NMS.

python examples/detect_objects.py detector.flam photograph.jpg [least score]
"""

import sys

import flambeau
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.export import Dim
from torchvision import ops

NAME = "facebook/detr-resnet-50"


class Detector(torch.nn.Module):
    """Takes uint8 [height, width, 3], and gives boxes in its pixels, their scores and classes."""

    def __init__(self) -> None:
        super().__init__()
        self.network = transformers.DetrForObjectDetection.from_pretrained(NAME)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.register_buffer("spread", torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, photograph: torch.Tensor, least: torch.Tensor) -> tuple[torch.Tensor, ...]:
        height, width, _ = photograph.shape
        pixels = photograph.permute(2, 0, 1)[None]
        small = F.interpolate(pixels, (512, 640), mode="bilinear", antialias=True)
        found = self.network((small / 255 - self.mean) / self.spread)
        scores, classes = found.logits[0].softmax(-1)[:, :-1].max(-1)
        units = ops.box_convert(found.pred_boxes[0], "cxcywh", "xyxy")
        boxes = torch.stack([units[:, 0::2] * width, units[:, 1::2] * height], -1).flatten(1)
        # Boxes of different classes are moved apart, so that they cannot suppress each other.
        kept = ops.nms(units + 3 * classes[:, None], scores, 0.5)
        kept = kept[scores[kept] > least]
        return boxes[kept], scores[kept], classes[kept]


@torch.no_grad()
def main(path: str, photograph: str, least: str = "0.7") -> None:
    detector = Detector().eval()
    example = torch.zeros(600, 800, 3, dtype=torch.uint8), torch.tensor(0.5)
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None
    flambeau.compile(detector, example, dynamic_shapes=sizes).save(path)

    inputs = np.array(Image.open(photograph).convert("RGB")), np.array(least, np.float32)
    found = flambeau.load(path)(*inputs)  # This needs NumPy alone.

    for box, score, number in zip(*found, strict=True):
        print(f"{score:4.0%} {detector.network.config.id2label[number]} at {box.round().tolist()}")
    expected = detector(*map(torch.from_numpy, inputs))
    torch.testing.assert_close(found, tuple(x.numpy() for x in expected), rtol=1e-3, atol=1e-2)
    print(f"PyTorch finds the same {len(found[0])}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
