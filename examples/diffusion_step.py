"""One artifact for a step of DDPM sampling: the denoiser, the schedule and the fresh noise.

python examples/diffusion_step.py step.flam

The denoiser is a small U-Net with random weights, so the picture is not one. Any `UNet2DModel` can
stand in its place.
"""

import sys

import diffusers
import flambeau
import numpy as np
import torch


class Step(torch.nn.Module):
    """Takes images at a time, which is an int64 scalar, to the time before."""

    def __init__(self, denoiser: diffusers.UNet2DModel, schedule: diffusers.DDPMScheduler) -> None:
        super().__init__()
        self.denoiser = denoiser
        # How much of the picture is left before each time, and after it.
        self.register_buffer("signal", torch.cat([torch.ones(1), schedule.alphas_cumprod]))

    def forward(self, images: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        before, now = self.signal[torch.stack([time, time + 1])]
        added = 1 - now / before
        noise = self.denoiser(images, time).sample
        clean = ((images - (1 - now).sqrt() * noise) / now.sqrt()).clamp(-1, 1)
        mean = before.sqrt() * added * clean + (1 - added).sqrt() * (1 - before) * images
        spread = ((1 - before) / (1 - now) * added).sqrt()  # It is zero for the last step.
        return mean / (1 - now) + spread * torch.randn_like(images)


@torch.no_grad()
def main(path: str) -> None:
    denoiser = diffusers.UNet2DModel(32, block_out_channels=(32, 32, 64, 64)).eval()
    schedule = diffusers.DDPMScheduler()
    images = torch.randn(2, 3, 32, 32)
    flambeau.compile(Step(denoiser, schedule), (images, torch.tensor(0))).save(path)

    session = flambeau.load(path).session(seed=7)  # This needs NumPy alone.
    results = {time: session(images.numpy(), np.array(time)) for time in (900, 0)}

    # Two draws of a step differ by their noise, and by nothing else.
    for time, ours in results.items():
        noise = denoiser(images, time).sample
        first, second = (schedule.step(noise, time, images).prev_sample.numpy() for _ in range(2))
        apart, usual = (ours - first).std(), (second - first).std()
        print(f"At time {time} it is {apart:.3f} from diffusers, which is {usual:.3f} from itself.")
        if not abs(apart - usual) <= 0.05 * usual + 1e-4:
            sys.exit("That is too much.")


if __name__ == "__main__":
    main(*sys.argv[1:])
