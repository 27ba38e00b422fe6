"""Compares random programs with eager PyTorch, and prints the smallest form of each failure."""

import argparse
import faulthandler
import logging
import sys
import warnings

import torch

from random_programs.check import Campaign

parser = argparse.ArgumentParser(prog="python -m random_programs", description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=1000, help="of programs that PyTorch exports")
options = parser.parse_args()

faulthandler.enable()
warnings.simplefilter("ignore")
logging.disable(logging.CRITICAL)
torch.set_num_threads(1)
campaign, seed = Campaign(), options.first
while campaign.checked < options.count and campaign.unexported < options.count:
    print(f"seed {seed}", end="\r", file=sys.stderr)
    if text := campaign.report(seed):
        print(text, end="\n\n", flush=True)
    seed += 1
print(campaign)
sys.exit(campaign.failed != 0 or not campaign.exports_enough())
