"""Builds an artifact that uses all that flambeau.nn has, saves it, and runs it."""

import sys
from pathlib import Path

import flambeau
import numpy as np
from flambeau import nn
from flambeau.nn import functional as F
from flambeau.nn import spec

NATIVE = Path(__file__).with_name("tally.c")


class Tally(nn.Object):
    def add(self, x):
        return nn.Extern("tally_add", NATIVE)(self, x, returns=spec.Tensor([]))


class Averager(nn.Module):
    """Its keys are all zero, so attention gives the mean of the sequence's values so far."""

    def __init__(self):
        self.embedding = nn.Embedding(4, 2)
        self.tokens_seen = nn.State(np.int64(0))
        self.say = nn.Print()

    def start(self, first):
        self.say("starting from {} after {} tokens", first, self.tokens_seen.read())
        return nn.Extern("tally_make", NATIVE)(first, returns=spec.Object(Tally))

    def feed(self, ids, sequence, cache, tally):
        count = ids.shape[0]
        self.say("seen {}", self.tokens_seen.read())
        self.tokens_seen.write(self.tokens_seen.read() + count)
        sequences, counts = F.full([1], sequence, "int64"), F.full([1], count, "int64")
        step = nn.CacheStep(cache, sequences, counts, count)
        values = self.embedding(ids)[:, None]
        means = step.attention(0, values, values * 0, values)
        gaps = nn.compute([count], lambda i: means.at(i, 0, 1) - means.at(i, 0, 0))
        self.say("then {}, at {}", self.tokens_seen.read(), step.positions)
        backwards = nn.Extern("reverse", NATIVE)(gaps, returns=spec.Tensor([count]))
        return backwards, tally.add(gaps), tally


def main(path):
    module = Averager()
    module.load_state_dict({"embedding.weight": np.array([[0, 2], [1, 7], [2, 12], [3, 17.0]])})
    feed = {
        "ids": spec.Tensor(["n"], "int64"),
        "sequence": spec.Int(),
        "cache": spec.Object(nn.PagedCache),
        "tally": spec.Object(Tally),
    }
    nn.compile(module, {"start": {"first": spec.Int()}, "feed": feed}).save(path)

    model, cache = flambeau.load(path), nn.PagedCache(layers=1, heads=1, width=2, pages=2)
    tally, first = model.start(100), cache.add()
    for ids, sequence in (([0, 1], lambda: first), ([2], lambda: cache.fork(first))):
        gaps, total, same = model.feed(np.array(ids), sequence(), cache, tally)
        assert isinstance(same, Tally)
        assert same == tally
        print("gaps", *(f"{gap:g}" for gap in gaps), f"total {total:g}", flush=True)
    try:
        model.start(-1)
    except flambeau.InputError as error:
        print(error, flush=True)
    del model  # The object keeps its code loaded.
    print("free pages", cache.free_pages, flush=True)


if __name__ == "__main__":
    sys.modules["torch"] = None  # So that importing it fails.
    main(sys.argv[1])
