"""The tensors that programs are given: ordinary ones, extreme ones, and ones with odd strides."""

import torch

STYLES = ["constant rows", "one huge element", "small integers", "holes", "subnormal"]
LAYOUTS = ["reversed", "every other", "offset"]


def data(seed, shape, dtype, style="normal", layout="contiguous"):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        x = _styled(torch.randn(shape, generator=generator).double(), style, dtype, generator)
    else:
        low = 0 if dtype in (torch.bool, torch.uint8) else -9
        x = torch.randint(low, 2 if dtype == torch.bool else 10, shape, generator=generator)
    return _laid_out(x.to(dtype), layout) if shape else x.to(dtype)


def huge(dtype):
    return 2e3 if dtype == torch.float16 else 1e6


def _styled(x, style, dtype, generator):
    if style == "constant rows" and x.ndim:
        return (x[..., :1] * 9).expand(x.shape).contiguous()
    if style == "one huge element":
        x.view(-1)[torch.randint(x.numel(), (), generator=generator)] = huge(dtype)
    if style == "small integers":
        return x.round() + 0.0  # No negative zeros.
    if style == "holes":
        x[(..., *(slice(n // 4, n - n // 4) for n in x.shape[-2:]))] = 0
    if style == "subnormal":
        return x * torch.finfo(dtype).tiny / 8
    return x


def _laid_out(x, layout):
    axes = list(reversed(range(x.ndim)))
    if layout == "reversed":
        return x.permute(axes).contiguous().permute(axes)
    if layout == "every other":
        return torch.stack([x, x.flip(0)], -1)[..., 0]
    if layout == "offset":
        return torch.cat([x[..., :1], x], -1)[..., 1:]
    return x
