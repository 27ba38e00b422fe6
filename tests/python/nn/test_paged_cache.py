"""The paged cache against a plain dense model of it."""

import functools
import itertools

import flambeau
import numpy as np
import pytest
import torch
from flambeau import nn
from flambeau.nn import spec
from support import GPU_TARGET, TARGET
from support.gpu_programs import paged_attention

LAYERS, HEADS, KEY_HEADS, WIDTH, PAGE = 2, 4, 2, 24, nn.PagedCache.PAGE_TOKENS


@functools.cache
def attention(window=None, dtype="float32", target=TARGET):
    def forward(cache, sequences, counts, q, kv, pick):
        step = nn.CacheStep(cache, sequences, counts, q.shape[0], dtype)
        layers = [step.attention(i, q, kv[i], kv[1 - i], window=window) for i in range(LAYERS)]
        return nn.functional.stack(layers)[pick], step.positions

    module, vector = nn.Module(), spec.Tensor(["s"], "int64")
    module.forward = forward
    specs = {
        "cache": spec.Object(nn.PagedCache),
        "sequences": vector,
        "counts": vector,
        "q": spec.Tensor(["t", HEADS, WIDTH]),
        "kv": spec.Tensor([2, "t", KEY_HEADS, WIDTH]),
        "pick": spec.Tensor([LAYERS], "int64"),
    }
    return nn.compile(module, {"forward": specs}, target=target, threads=2)


def new_cache(pages, **options):
    return nn.PagedCache(LAYERS, KEY_HEADS, WIDTH, pages, **options)


def tokens(random, count):
    shapes = (count, HEADS, WIDTH), (2, count, KEY_HEADS, WIDTH)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def feed(model, cache, counts, q, kv, pick=(0, 1)):
    return model(
        cache, np.array(list(counts)), np.array(list(counts.values())), q, kv, np.array(pick)
    )


def dense(q, kv, window):
    """For the last len(q) tokens."""
    kv = kv.astype(np.float64).repeat(HEADS // KEY_HEADS, 2)
    keys = np.arange(kv.shape[1])
    distance = keys[-len(q) :, None] - keys
    scores = np.einsum("qhd,lkhd->lhqk", q, kv) / np.sqrt(WIDTH)
    weights = np.exp(scores) * ((distance >= 0) & (distance < (window or np.inf)))
    return np.einsum("lhqk,lkhd->lqhd", weights / weights.sum(-1, keepdims=True), kv[::-1])


@pytest.mark.parametrize("target", [TARGET, GPU_TARGET])
def test_a_bias_sinks_and_cross_attention(target):
    random = np.random.default_rng(0)
    bias, sinks = random.standard_normal((HEADS, 7), np.float32), np.float32([0, 3, -np.inf, 200])

    def encode(cache, sequences, counts, kv):
        step = nn.CacheStep(cache, sequences, counts, kv.shape[1])
        for layer in range(LAYERS):
            step.append(layer, kv[0], kv[1])

    def forward(cache, sequences, counts, kv, q, sources, bias, sinks):
        step = nn.CacheStep(cache, sequences, counts, q.shape[0], sources=sources)
        own = [
            step.attention(layer, q, kv[0], kv[1], window=window, bias=bias, sinks=sinks)
            for layer, window in enumerate([None, 20])
        ]
        return *own, step.cross_attention(1, q)

    def expected(q, kv, window=np.inf, is_own=True):
        keys, values = kv.astype(np.float64).repeat(HEADS // KEY_HEADS, 2)
        distance = np.arange(len(q))[:, None] - np.arange(len(keys))
        weights = np.exp(np.einsum("qhd,khd->hqk", q, keys) / np.sqrt(WIDTH))
        if is_own:
            weights *= np.exp(bias[:, distance.clip(0, 6)]) * (distance >= 0) * (distance < window)
        total = weights.sum(-1, keepdims=True) + is_own * np.exp(np.float64(sinks))[:, None, None]
        return np.einsum("hqk,khd->qhd", weights / total, values)

    module, vector = nn.Module(), spec.Tensor(["s"], "int64")
    module.encode, module.forward = encode, forward
    shared = {"cache": spec.Object(nn.PagedCache), "sequences": vector, "counts": vector}
    shared["kv"] = spec.Tensor([2, "t", KEY_HEADS, WIDTH])
    rest = {"q": spec.Tensor(["t", HEADS, WIDTH]), "sources": vector}
    rest |= {"bias": spec.Tensor(bias.shape), "sinks": spec.Tensor([HEADS])}
    model = nn.compile(module, {"encode": shared, "forward": shared | rest}, target=target)

    cache = new_cache(40)
    sources, targets = np.array([[cache.add() for _ in range(2)] for _ in range(2)])
    (_, stored), (q, kv) = tokens(random, 251), tokens(random, 263)
    arguments = cache, targets, np.array([260, 3]), kv, q, sources, bias, sinks
    with pytest.raises(flambeau.InputError, match="none of them empty"):
        model(*arguments)
    model.encode(cache, sources, np.array([1, 250]), stored)
    results = np.stack(model(*arguments))
    for own, source in (slice(260), slice(1)), (slice(260, None), slice(1, None)):
        right = [expected(q[own], kv[:, own], window) for window in (np.inf, 20)]
        right.append(expected(q[own], stored[:, source], is_own=False))
        np.testing.assert_allclose(results[:, own], right, atol=1e-5)


@pytest.mark.parametrize(("window", "dtype"), [(None, "float32"), (21, "float32"), (40, "float16")])
@pytest.mark.parametrize("seed", range(3))
def test_random_operations_agree_with_a_dense_model(window, dtype, seed):
    random, model, pages = np.random.default_rng(seed), attention(window, dtype), 20
    cache, held, outcomes = new_cache(pages, window=window, dtype=dtype), {}, set()

    def extend():
        chosen = random.permutation(list(held))[: random.integers(1, 4)]
        counts = {int(s): int(random.choice([1, 1, 5, 16, 37])) for s in chosen}
        q, kv = tokens(random, sum(counts.values()))
        # An index that is out of bounds fails the call after the pages have been written.
        results, positions = feed(
            model, cache, counts, q, kv, (0, 1 if random.random() < 0.9 else 2)
        )
        edges = np.cumsum([0, *counts.values()])
        for sequence, start, end in zip(counts, edges, edges[1:], strict=False):
            before = held[sequence].shape[1]
            held[sequence] = np.concatenate([held[sequence], kv[:, start:end].astype(dtype)], 1)
            expected = dense(q[start:end], held[sequence], window)
            np.testing.assert_allclose(results[:, start:end], expected, atol=1e-5)
            assert positions[start:end].tolist() == list(range(before, before + end - start))

    def add():
        held[cache.add()] = np.zeros((2, 0, KEY_HEADS, WIDTH), dtype)

    def fork():
        parent = random.choice(list(held))
        held[cache.fork(parent)] = held[parent]

    def remove():
        sequence = random.choice(list(held))
        cache.remove(sequence)
        del held[sequence]

    def roll_back():
        sequence = random.choice(list(held))
        kept = random.integers(held[sequence].shape[1] + 1)
        cache.roll_back(sequence, held[sequence].shape[1] - kept)
        held[sequence] = held[sequence][:, :kept]

    failures = "out of pages", "out of bounds", "has moved on"
    for _ in range(400):
        operation = (
            random.choice([add, fork, roll_back, remove, remove, *[extend] * 7]) if held else add
        )
        try:
            operation()
            outcomes.add(operation.__name__)
        except flambeau.InputError as error:
            outcomes.add(next(reason for reason in failures if reason in str(error)))
        assert {s: cache.length(s) for s in held} == {s: kv.shape[1] for s, kv in held.items()}
    assert outcomes >= {"add", "fork", "roll_back", "remove", "extend", *failures[:2]}
    for sequence in held:
        cache.remove(sequence)
    assert cache.free_pages == pages


def test_on_a_cpu_a_token_has_the_same_bits_however_its_sequence_is_cut():
    cpu = "host" if TARGET == GPU_TARGET else TARGET
    model, (q, kv) = attention(21, target=cpu), tokens(np.random.default_rng(0), 70)
    results = []
    for edges in ([0, 70], [0, 3, 40, 69, 70], range(71)):
        cache = new_cache(5, window=21)
        sequence, spans = cache.add(), itertools.pairwise(edges)
        parts = [feed(model, cache, {sequence: b - a}, q[a:b], kv[:, a:b])[0] for a, b in spans]
        results.append(np.concatenate(parts, 1).tobytes())
    assert len(set(results)) == 1


def test_forks_share_their_prompt():
    random, cache = np.random.default_rng(0), new_cache(100)
    first = cache.add()
    feed(attention(), cache, {first: 1000}, *tokens(random, 1000))
    feed(attention(), cache, {cache.fork(first): 1 for _ in range(8)}, *tokens(random, 8))
    assert 100 - cache.free_pages == 63 + 8


def test_a_window_needs_few_pages_for_ever():
    cache, step = new_cache(3, window=21), tokens(np.random.default_rng(0), 1)
    sequence = cache.add()
    for _ in range(10_000):
        feed(attention(21), cache, {sequence: 1}, *step)
    assert cache.length(sequence) == 10_000


@pytest.mark.parametrize(
    ("cache", "sequences", "counts", "message"),
    [
        (new_cache(2), [7], [2], "no sequence 7"),
        (new_cache(2), [0, 0], [1, 1], "stands twice"),
        (new_cache(2), [0], [3], "2 tokens in all"),
        (new_cache(2, window=8), [0], [2], "window of 8 tokens, but layer 0 sees all"),
        (new_cache(2, dtype="float16"), [0], [2], "takes float16"),
        (nn.PagedCache(3, KEY_HEADS, WIDTH, 2), [0], [2], "does not write layer 2"),
        (nn.PagedCache(1, KEY_HEADS, WIDTH, 2), [0], [2], "writes layer 1"),
    ],
)
def test_a_wrong_step_names_its_cause_and_changes_nothing(cache, sequences, counts, message):
    sequence, step = cache.add(), tokens(np.random.default_rng(0), 2)
    with pytest.raises(flambeau.InputError, match=message):
        attention()(cache, np.array(sequences), np.array(counts), *step, np.arange(2))
    assert cache.length(sequence) == 0


def test_a_tensor_is_no_cache():
    with pytest.raises(flambeau.InputError, match=r"expected a flambeau\.PagedCache, got a tensor"):
        feed(attention(), np.array(0), {0: 1}, *tokens(np.random.default_rng(0), 1))


@pytest.mark.parametrize("target", [TARGET, GPU_TARGET])
@pytest.mark.parametrize("window", [None, 250])
def test_an_int8_cache(target, window):
    model, (q, kv) = attention(window, "int8", target), tokens(np.random.default_rng(0), 530)
    kv[:, 5], kv[:, 6, :, 3] = 0, 9

    def in_steps(length):
        cache = new_cache(40, window=window, dtype="int8")
        own = cache.add()
        cuts = [slice(first, first + length) for first in range(0, len(q), length)]
        parts = [feed(model, cache, {own: len(q[cut])}, q[cut], kv[:, cut])[0] for cut in cuts]
        return np.concatenate(parts, 1)

    whole, expected = in_steps(530), dense(q, kv, window)
    assert np.linalg.norm(whole - expected) < 0.015 * np.linalg.norm(expected)
    if target != GPU_TARGET:
        np.testing.assert_array_equal(in_steps(3), whole)
        kv[0, 300, 0, 0] = np.inf
        spoilt = in_steps(530)
        np.testing.assert_array_equal(spoilt[:, :300], whole[:, :300])
        assert np.isnan(spoilt[:, 300:, 0]).all()


@pytest.mark.parametrize("target", [TARGET, GPU_TARGET])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_queries_and_pages_in_halves(dtype, target):
    model, cache = (
        paged_attention(dtype, target, HEADS, KEY_HEADS, WIDTH),
        new_cache(20, dtype=dtype),
    )
    q, kv = (
        torch.tensor(x).to(getattr(torch, dtype)) for x in tokens(np.random.default_rng(0), 251)
    )
    sequence = torch.tensor([cache.add()])
    steps = [
        torch.stack(model(cache, sequence, torch.tensor([len(q[part])]), q[part], kv[:, part]))
        for part in (slice(250), slice(250, None))
    ]
    expected = dense(q.double().numpy(), kv.double().numpy(), None)
    np.testing.assert_allclose(
        torch.cat(steps, 1).double(), expected, atol=2 * torch.finfo(q.dtype).eps
    )


def test_forks_on_a_gpu():
    model, cache = attention(70, target=GPU_TARGET), new_cache(8)
    q, kv = tokens(np.random.default_rng(0), 79)
    parent = cache.add()
    first = feed(model, cache, {parent: 75}, q[:75], kv[:, :75])[0]
    np.testing.assert_allclose(first, dense(q[:75], kv[:, :75], 70), atol=1e-5)
    both = feed(model, cache, {parent: 1, cache.fork(parent): 3}, q[75:], kv[:, 75:])[0]
    expected = dense(q[75:76], kv[:, :76], 70), dense(q[76:], np.delete(kv, 75, 1), 70)
    np.testing.assert_allclose(both, np.concatenate(expected, 1), atol=1e-5)
    with pytest.raises(flambeau.InputError, match="another device"):
        feed(attention(70, target="host"), cache, {parent: 1}, q[:1], kv[:, :1])
