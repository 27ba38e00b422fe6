"""Compares random programs with eager PyTorch, and prints the smallest form of each failure."""

import argparse
import collections
import faulthandler
import logging
import sys
import warnings

import torch

from fuzz.check import report

parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=1000, help="of programs that PyTorch exports")
options = parser.parse_args()

faulthandler.enable()
warnings.simplefilter("ignore")
logging.disable(logging.CRITICAL)
torch.set_num_threads(1)
kernels, seed, checked, failed = collections.Counter(), options.first, 0, 0
while checked < options.count:
    print(f"seed {seed}", end="\r", file=sys.stderr)
    before = kernels.total()
    if text := report(seed, kernels):
        print(text, end="\n\n", flush=True)
        failed += 1
    checked += kernels.total() > before or text is not None
    seed += 1
print(f"{failed} of {checked} programs failed; kernels: {dict(kernels.most_common())}")
sys.exit(failed != 0)
