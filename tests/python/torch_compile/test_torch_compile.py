"""`torch.compile(module, backend="flambeau")`."""

import concurrent.futures
import copy
import gc
import math
import os
import re
import weakref
from pathlib import Path

import flambeau
import numpy as np
import pytest
import torch
import transformers
from flambeau._dynamo import build, graph
from support import assert_same
from torch import nn, randn
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """Each that is made."""
    torch.compiler.reset()
    made, original = [], build.Build.__init__
    monkeypatch.setattr(
        build.Build, "__init__", lambda *args: made.append(args[0]) or original(*args)
    )
    return made


def compiled(function, **options):
    return torch.compile(function, backend="flambeau", **options)


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 5)
    return nn.Sequential(*layers).eval()


def check(function, *calls, **options):
    ours = compiled(copy.deepcopy(function), **options)
    for call in calls:
        first, second = copy.deepcopy(call), copy.deepcopy(call)
        assert_same((ours(*first), first), (function(*second), second))


def test_one_build_serves_every_size(builds):
    check(network(), *[(randn(n, 3, 5, 5),) for n in (2, 7, 13)], dynamic=True)
    assert len(builds) == 1


def test_a_transformer_with_changing_lengths():
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    calls = [(torch.randint(50, shape),) for shape in [(2, 5), (3, 9), (4, 20)]]
    check(transformers.BertModel(config).eval(), *calls)


def test_one_build_serves_every_value_of_a_float(builds):
    check(
        lambda x, heat: (x / heat).softmax(0) * (1 - heat),
        *[(randn(4), n / 7) for n in range(1, 9)],
    )
    assert len(builds) == 2  # Dynamo takes the first value for a constant.


def test_numbers_may_change():
    def scale(x, factor, count):
        return nn.functional.layer_norm(x * count, (4,), eps=factor), count + x.shape[0]

    check(scale, *[(randn(n, 4), n / 10, 7 * n) for n in (2, 3, 5, 3)])


def test_a_float_that_an_operator_must_know_keeps_few_builds_and_no_files(builds, monkeypatch):
    monkeypatch.setattr(graph, "_MOST_BUILDS", 2)
    ours, x = compiled(lambda x, power: x**power), torch.rand(4)
    for n in 2, 3, 5, 3, 4, 6, 7, 8, 9:
        assert_same(ours(x, n / 10), x ** (n / 10))
    alive = weakref.WeakSet(builds)
    builds.clear()
    gc.collect()
    assert len(alive) <= 2 + 2  # Dynamo makes one or two graphs for the first values.
    assert len(list(Path(os.environ["FLAMBEAU_CACHE"]).iterdir())) == 1


def test_a_bad_index_costs_no_export(builds):
    module = nn.Embedding(3, 2)
    ours = compiled(module)
    for bad in 3, 9, -1:
        with pytest.raises(flambeau.InputError, match="index out of bounds"):
            ours(torch.tensor([bad]))
        assert_same(ours(torch.tensor([2])), module.weight[2:])
    assert len(builds) == 1


def test_threads_may_bring_new_sizes_at_once():
    module = network().requires_grad_(False)
    ours, inputs = compiled(module, dynamic=False), [randn(1 + n % 6, 3, 5, 5) for n in range(60)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ours, inputs))
    assert_same(results, list(map(module, inputs)))


def test_results_are_on_the_devices_that_were_asked_for():
    def function(x):
        moved = (x + 1).to("meta")
        return moved, moved[1:], torch.zeros(2, device="meta"), x.to("meta"), x * 2

    x = randn(3)
    ours, theirs = compiled(function)(x), function(x)
    assert [(y.device, y.shape) for y in ours] == [(y.device, y.shape) for y in theirs]
    assert_same(ours[-1], theirs[-1])


def test_inputs_that_overlap_in_one_call_need_not_in_the_next():
    def function(a, b):
        return a - b, b[1:]

    x, ours = randn(5), compiled(function)
    for call in (x[:4], x[1:]), (randn(4), randn(4)):
        assert_same(ours(*call), function(*call))


def test_writes_cross_graph_breaks_through_views(builds):
    def broken(x):
        row, doubled = x[1], x.t() * 2
        left, right = doubled.split(2)
        torch._dynamo.graph_break()
        row.add_(1)
        torch._dynamo.graph_break()
        right.mul_(x.sum())
        return (doubled + 1, left) if x.sum() > -99 else None

    check(broken, *[(randn(n, 4),) for n in (3, 5, 6)])
    assert len(builds) >= 3


def test_two_instances_share_a_build_but_not_their_weights(builds):
    first, second, x = network(), network(), randn(2, 3, 5, 5)
    for module in first, second, first:
        assert_same(compiled(module, options={"freeze": True})(x), module(x))
    ((only),) = builds
    assert len(only._prepared) == 2
    del second
    gc.collect()
    assert len(only._prepared) == 1


@pytest.mark.parametrize(
    "update",
    [
        lambda m: m[4].weight[3, 7].add_(1),
        lambda m: m[1].running_var.mul_(2),
        lambda m: m[0].weight.data.neg_(),
        lambda m: setattr(m[4].weight, "data", randn(5, 72)),
        lambda m: m.load_state_dict(network().state_dict(), assign=True),
    ],
)
def test_frozen_weights_are_packed_again_after_an_update(builds, update):
    module, x = network(), randn(2, 3, 5, 5)
    ours = compiled(module, options={"freeze": True})
    before, (packed,) = ours(x), builds[0]._prepared.values()
    ours(x)
    assert next(iter(builds[0]._prepared.values())) is packed
    update(module)
    assert_same(ours(x), module(x))
    assert not torch.equal(ours(x), before)


def test_weights_are_live_unless_they_are_frozen(builds):
    module, x = nn.Linear(256, 256), randn(4, 256)
    ours = compiled(module)
    ours(x)
    module.weight.data[100, 7] = 5
    module.bias.numpy()[3] = 9
    assert_same(ours(x), module(x))
    for options in None, {"freeze": False}:
        torch.compiler.reset()
        with torch._inductor.config.patch(freezing=True):
            assert_same(compiled(module, options=options)(x), module(x))
    assert [len(each._prepared) for each in builds] == [0, 1, 0]


@pytest.mark.parametrize("freezing", [False, True])
def test_written_buffers_stay_the_callers(freezing):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    module = Counter()
    with torch._inductor.config.patch(freezing=freezing):
        results = [compiled(module)(torch.ones(3))[0].item() for _ in range(2)]
    assert (results, module.total.tolist()) == ([2, 4], [2, 2, 2])


def test_autocast_and_inference_mode_are_followed():
    with torch.autocast("cpu", torch.bfloat16):
        check(nn.Linear(4, 4), (randn(2, 4),))
    with torch.inference_mode():
        check(network(), (randn(2, 3, 5, 5),))


def test_what_cannot_be_done_is_refused():
    with torch.enable_grad(), pytest.raises(flambeau.UnsupportedError, match=r"torch\.no_grad"):
        compiled(nn.Linear(2, 2))(randn(1, 2))
    with pytest.raises(flambeau.UnsupportedError, match="airy_ai") as caught:
        compiled(lambda x: torch.special.airy_ai(x))(randn(2, 2))
    assert "test_torch_compile.py:" in str(caught.value)
    assert "wrapper.py" not in str(caught.value)


def test_the_disk_cache_serves_other_weights(monkeypatch):
    check(network(), (randn(2, 3, 5, 5),))
    torch.compiler.reset()
    monkeypatch.delattr(flambeau._compiler, "compile_with_late_weights")
    check(network(), (randn(2, 3, 5, 5),))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data.replace(np.float32(7.25).tobytes(), np.float32(7.5).tobytes()),
        None,
    ],
    ids=["empty", "short", "one weight", "missing"],
)
def test_a_damaged_entry_of_the_disk_cache_is_built_again(damage):
    def function(x):
        return x * torch.tensor([7.25, 1, 2, 3, 4, 5, 6, 8, 9])

    check(function, (randn(9),))
    (entry,) = Path(os.environ["FLAMBEAU_CACHE"]).glob("*/model.flam")
    whole = entry.read_bytes()
    entry.unlink()
    if damage:
        assert damage(whole) != whole
        entry.write_bytes(damage(whole))
    torch.compiler.reset()
    check(function, (randn(9),))
    assert entry.read_bytes() == whole


def test_the_disk_caches_key_holds_the_whole_compiler():
    names = {Path(path).name.partition(".")[0] for path, *_ in flambeau._disk_cache._build()}
    assert {
        "libflambeau_compiler",
        "libflambeau_runtime",
        "_compiler",
        "_export",
        "rotary",
    } <= names


def test_precision_follows_pytorchs_switches_unless_it_is_given(cli, request):
    def policy(**options):
        cache = Path(os.environ["FLAMBEAU_CACHE"])
        before = set(cache.glob("*/model.flam"))
        compiled(module, **options)(randn(2, 3, 5, 5))
        (new,) = set(cache.glob("*/model.flam")) - before
        return re.search(r"precision +(\S+)", cli(f"inspect {new}"))[1]

    module = network()
    assert policy() == "matmul=highest,conv=highest"  # cuDNN's default of TF32 is not a CPU's.
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert policy() == "matmul=high,conv=highest"
    assert policy(options={"precision": "medium"}) == "medium"
    assert graph.precision_of_switches("cuda") == "matmul=high,conv=high"


def test_a_part_or_a_conjugate_of_an_input_stays_a_view():
    def function(z):
        return z[1:].conj(), z.imag, z.conj().imag, z.view(torch.int32)

    z = randn(3, dtype=torch.complex64)
    views = compiled(function)(z)
    z.add_(1j)
    assert_same(views, function(z))


def with_fallback(function, *calls, **options):
    """Gives the one warning."""
    with pytest.warns(UserWarning, match="PyTorch runs them") as caught:
        check(function, *calls, options={"fallback": True}, **options)
    (message,) = [str(x.message) for x in caught if "PyTorch runs" in str(x.message)]
    return message


def test_what_has_no_converter_runs_in_pytorch_and_the_rest_stays_compiled(builds):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            y = self.first(x).relu()
            top = y[:2]
            packed, pivots = torch.linalg.lu_factor(y.t() @ y + torch.eye(4))
            top.mul_(2)
            z = self.second(torch.special.airy_ai(y) @ packed)
            return z.reshape(x.shape[0] * 2, 2), pivots, x.add_(1)

    message = with_fallback(Mixed(), (randn(3, 4),), (randn(7, 4),), dynamic=True)
    assert message.endswith("aten.linalg_lu_factor.default, aten.special_airy_ai.default")
    assert sum(hasattr(each, "model") for each in builds) == 3


def test_any_other_refusal_is_narrowed_to_its_node():
    def function(x):
        z = torch.complex(x.exp(), x.cos() / 4) * 2
        return (z.logcumsumexp(0).abs() + 1).tanh() * x

    assert with_fallback(function, (randn(5),), (randn(5),)).endswith(": logcumsumexp")


def test_a_fallback_inside_an_autocast():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.special.airy_ai((x @ x).float())
            z = y @ x
        return z, y @ x

    with_fallback(function, (randn(4, 4),))


def test_a_fallback_hides_no_other_error(recwarn):
    model = compiled(nn.Embedding(3, 2), options={"fallback": True})
    with pytest.raises(flambeau.InputError, match="out of bounds"):
        model(torch.tensor([3]))
    with torch.enable_grad(), pytest.raises(flambeau.UnsupportedError, match=r"torch\.no_grad"):
        model(torch.tensor([0]))
    assert not any("PyTorch runs" in str(x.message) for x in recwarn)


def test_pytorchs_seed_fixes_the_random_numbers():
    model, draws = compiled(torch.rand_like), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        draws.append(torch.cat([model(torch.ones(9)), model(torch.ones(9))]))
    assert torch.equal(draws[0], draws[1])
    assert len(torch.cat(draws).unique()) == 36


def test_numbers_that_change_their_sign_or_scale_a_spectrum():
    check(lambda x, start: x[start:] * 2, *((randn(9), n) for n in (-2, -3, -4, 3, -1)))
    check(lambda x, gain: torch.fft.rfft(x) * gain, *((randn(8), g) for g in (0.5, 1.5, 2.5)))


def test_a_length_that_is_rounded_up_to_a_power_of_two():
    def function(x):
        return torch.fft.rfft(x, n=2 ** math.ceil(math.log2(x.shape[1])))

    check(function, *((randn(2, n),) for n in (21, 40, 7, 64, 65)))


def test_checkpointed_and_repeated_blocks():
    check(lambda x: checkpoint(torch.sin, x, use_reentrant=False) * 2, (randn(4),))
    block = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    check(lambda x: block(block(x)), (randn(4),))


@pytest.mark.parametrize("kind", [nn.Buffer, nn.Parameter])
def test_quantize_leaves_a_mask_alone(kind):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = kind(torch.full((1024, 1024), -math.inf).triu(1))

        def forward(self, positions):
            return nn.functional.embedding(positions, self.mask) + 1

    check(Masked(), (torch.arange(3),), options={"quantize": "int8"})


def test_quantize_leaves_a_bank_of_filters_alone():
    bank = nn.Linear(200, 40, bias=False).requires_grad_(False)
    bank.weight.copy_(1 - (torch.arange(200) - torch.arange(40)[:, None] * 5).abs() / 5).relu_()
    power = torch.logspace(4, -6, 200).repeat(32, 1)
    check(lambda x: bank(x).log10(), (power,), options={"quantize": "int16"})


def test_quantize_refuses_weights_that_it_cannot_freeze():
    with torch.inference_mode(), pytest.raises(flambeau.UnsupportedError, match="inference mode"):
        compiled(nn.Linear(32, 32), options={"quantize": "int8"})(randn(2, 32))
