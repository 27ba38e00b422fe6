"""Times what stands around a network beside eager PyTorch, and experts beside reading them."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import flambeau
import numpy as np
import torch
import torch.nn.functional as F
import torchvision
import transformers
from engines import Call
from limits import Limits
from race import race, speed_over
from tables import parser_for, quieten, table, write_page
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

THREADS = 2
EXPERTS, CHOSEN, WIDTH, EXPERT_WIDTH = 64, 4, 2048, 768
Case = tuple[Callable[..., Any], tuple[torch.Tensor, ...]]


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: torch.Tensor) -> Any:
        return self.function(*args)


def spectrogram() -> Case:
    def function(samples: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
        return torch.stft(samples, 400, 160, window=window, return_complex=True)

    return function, (torch.randn(30 * 16_000), torch.hann_window(400))


def suppression() -> Case:
    corners = torch.rand(5000, 2) * 800
    boxes = torch.cat([corners, corners + 20 + torch.rand(5000, 2) * 200], 1)
    return partial(torchvision.ops.nms, iou_threshold=0.5), (boxes, torch.rand(5000))


def inverses() -> Case:
    return torch.linalg.inv, (torch.randn(10_000, 3, 3) + 6 * torch.eye(3),)


def rows_of_samples() -> Case:
    return torch.fft.rfft, (torch.randn(512, 2048),)


def of_a_large_matrix(function: Callable[..., Any]) -> Case:
    noise = torch.randn(500, 500)
    return function, (noise + noise.T + 100 * torch.eye(500),)


def photograph() -> Case:
    resize = partial(F.interpolate, size=(512, 640), mode="bilinear", antialias=True)
    return resize, (torch.randint(256, (1, 1080, 1920, 3)).byte().permute(0, 3, 1, 2),)


CASES: dict[str, Callable[[], Case]] = {
    "STFT of 30 s at 16 kHz, by frames of 400": spectrogram,
    "NMS of 5,000 boxes": suppression,
    "10,000 inverses of 3x3": inverses,
    "`rfft` of 512 rows of 2,048": rows_of_samples,
    "One inverse of 500x500": partial(of_a_large_matrix, torch.linalg.inv),
    "The eigenvalues of 500x500": partial(of_a_large_matrix, torch.linalg.eigvalsh),
    "The singular values of 500x500": partial(of_a_large_matrix, torch.linalg.svdvals),
    "The QR factors of 500x500": partial(of_a_large_matrix, torch.linalg.qr),
    "Resizing 1920x1080 bytes to 640x512": photograph,
}


def eager(make: Callable[[], Case]) -> tuple[Call, None]:
    # Once glibc has freed a block this large, it keeps smaller ones. Otherwise eager may fault its
    # results' pages in on every call, and take several times as long.
    torch.empty(30 << 20, dtype=torch.uint8)
    function, inputs = make()
    return partial(function, *inputs), None


def compiled(make: Callable[[], Case]) -> tuple[Call, None]:
    function, inputs = make()
    model = flambeau.compile(Function(function), inputs, threads=THREADS)
    torch.testing.assert_close(model(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
    return partial(model, *inputs), None


def experts() -> tuple[Call, None]:
    """Each call has another token, so its experts are seldom in a cache."""
    config = transformers.Qwen3MoeConfig(
        hidden_size=WIDTH,
        moe_intermediate_size=EXPERT_WIDTH,
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        experts_implementation="grouped_mm",
    )
    layer, tokens = Qwen3MoeSparseMoeBlock(config).eval(), torch.randn(256, 1, 1, WIDTH).unbind()
    for weight in layer.parameters():
        weight.normal_(std=0.02)
    model = flambeau.compile(layer, (tokens[0].clone(),), threads=THREADS)
    torch.testing.assert_close(model(tokens[0]), layer(tokens[0]), rtol=1e-4, atol=1e-4)
    cycle = itertools.cycle(tokens)
    return lambda: model(next(cycle)), None


def reading() -> tuple[Call, None]:
    limits = Limits(THREADS)
    reads = [limits.reads(CHOSEN * 3 * WIDTH * EXPERT_WIDTH) for _ in range(EXPERTS // CHOSEN)]
    chooser = np.random.default_rng(0)
    return lambda: reads[chooser.integers(len(reads))](), None


def milliseconds(turns: list[float]) -> str:
    return f"{1000 * statistics.median(turns):.2f}"


def main() -> None:
    parser = parser_for(__doc__, "pipelines")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    quieten()
    rows = [["", "Flambeau, ms", "Eager, ms", "Speed"]]
    for name, make in CASES.items():
        builds = {"flambeau": partial(compiled, make), "eager": partial(eager, make)}
        ours, theirs = race(builds, THREADS, options.rounds)[0].values()
        rows.append([name, *map(milliseconds, (ours, theirs)), f"{speed_over(ours, theirs):.2f}x"])
    ours, limit = race({"flambeau": experts, "reads": reading}, THREADS, options.rounds)[0].values()
    parts = [
        table(rows),
        f"One token through Qwen3's layer of {EXPERTS} experts of {WIDTH:,} by {EXPERT_WIDTH}, "
        f"with {CHOSEN} chosen, takes {milliseconds(ours)} ms in float32, routing and all. That is "
        f"{speed_over(limit, ours):.2f}x the time of a loop that only reads the bytes of {CHOSEN}.",
    ]
    write_page(options.output, THREADS, parts)


if __name__ == "__main__":
    main()
