"""Writes resnet.pt2, which goes from a photograph's bytes to probabilities, and labels.txt."""

from pathlib import Path

import timm
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True)
        self.mean = torch.tensor(self.network.pretrained_cfg["mean"])[:, None, None]
        self.deviation = torch.tensor(self.network.pretrained_cfg["std"])[:, None, None]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        image = pixels.movedim(2, 0)[None] / 255
        image = nn.functional.interpolate(image, 224, mode="bilinear", antialias=True)
        return self.network((image - self.mean) / self.deviation)[0].softmax(0)


if __name__ == "__main__":
    example = torch.zeros(480, 640, 3, dtype=torch.uint8)
    sizes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(Classifier().eval(), (example,), dynamic_shapes=sizes)
    torch.export.save(program, "resnet.pt2")
    labels = timm.data.ImageNetInfo().label_descriptions()
    Path("labels.txt").write_text("".join(f"{label}\n" for label in labels))
