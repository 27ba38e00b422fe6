"""A model in a service: other processes, many threads, many calls, and failures around it."""

import concurrent.futures
import fcntl
import multiprocessing
import os
import pickle
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import flambeau
import numpy as np
import pytest
import torch
from support import assert_same, compiled, export
from torch import nn, randn


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


@pytest.fixture(scope="module")
def product():
    return compiled(lambda x: (x @ x.t()).softmax(1), randn(99, 64), dynamic=True)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_model_works_in_another_process(product, method):
    x = randn(300, 64).numpy()
    expected = product(x)  # The thread pool is now running.
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert np.array_equal(pool.apply_async(product, (x,)).get(120), expected)


def test_a_model_that_is_inherited_by_fork_works(product):
    x = randn(300, 64).numpy()
    expected = product(x)
    if (child := os.fork()) == 0:
        os._exit(0 if np.array_equal(product(x), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_forked_during_a_stateful_call_is_told_to_reset():
    class Counter(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x).sum() * 0 + self.calls

    layer, x, stop = Counter(512, 512), np.ones((512, 512), "f"), threading.Event()
    layer.register_buffer("calls", torch.zeros(1))
    model = compiled(layer, torch.from_numpy(x))

    def serve():
        while not stop.is_set():
            model(x)

    def in_child():
        signal.alarm(60)
        try:
            return 0 if model(x)[0] >= 1 else 1  # The fork fell between two calls.
        except flambeau.InputError as error:
            model.reset()
            return 0 if "reset()" in str(error) and model(x)[0] == 1 else 1

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(serve)
        statuses = []
        for _ in range(4):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                try:
                    os._exit(in_child())
                finally:
                    os._exit(2)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
    assert statuses == [0] * 4


def test_a_model_holds_no_descriptor_and_outlives_their_closing(tmp_path):
    compiled(lambda x: x + 1, randn(4)).save(tmp_path / "add.flam")
    compiled(lambda x: x * 100, randn(4)).save(tmp_path / "times.flam")
    daemon = """if True:
        import os, flambeau, numpy
        x, before = numpy.full(4, 3, "f"), os.listdir("/proc/self/fd")
        first = flambeau.load("add.flam")
        first(x)
        assert os.listdir("/proc/self/fd") == before
        os.closerange(3, 1024)
        print(flambeau.load("times.flam")(x)[0], first(x)[0])
    """
    assert subprocess.check_output([sys.executable, "-c", daemon], cwd=tmp_path) == b"300.0 4.0\n"


def test_a_signal_stops_a_call_that_would_never_end():
    def count(x):
        return torch.while_loop(lambda x: x.sum() != 0, lambda x: (x - 1,), (x,))[0]

    model = compiled(count, torch.ones(1))
    # A background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model(torch.tensor([torch.inf]))
    assert model(torch.tensor([3.0])) == 0


def test_workers_flush_subnormals_when_the_caller_does():
    x = torch.full((1 << 22,), 1e-39)
    model = compiled(lambda x: x * 2, x)
    assert model(x).view(torch.int32).all()
    torch.set_flush_denormal(True)
    try:
        assert not any(model(x).view(torch.int32).any() for _ in range(9))
    finally:
        torch.set_flush_denormal(False)


def test_a_pickle_holds_the_current_state():
    model = flambeau.load(Path(__file__).parents[2] / "artifacts/version-1/state.flam")
    session, x = model.session(), torch.zeros(1, 4)
    model(x), session(x), session(x)
    other_model, other_session = pickle.loads(pickle.dumps((model, session)))
    assert [each(x)[0, 0] for each in (other_model, other_session, model)] == [2, 3, 2]
    other_model.reset()
    assert other_model(x)[0, 0] == 1


def test_eight_threads_get_the_bits_of_one(product, tmp_path):
    product.save(tmp_path / "m.flam")
    alone = flambeau.load(tmp_path / "m.flam", threads=1)
    inputs = [randn(n, 64) for n in range(2, 300, 3)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(product, inputs), map(alone, inputs)))


def test_memory_is_flat_over_many_calls_of_changing_sizes(product):
    inputs = [randn(n, 64).numpy() for n in np.random.default_rng(0).integers(2, 40, 1000)]
    sizes = []
    for _ in range(101):
        for x in inputs:
            product(x)
        sizes.append(resident_megabytes())
    assert sizes[-1] - sizes[0] < 1


def test_an_idle_model_has_only_sleeping_threads(product, tmp_path):
    product.save(tmp_path / "m.flam")
    script = """if True:
        import flambeau, numpy
        model = flambeau.load("m.flam", threads=4)
        print(model(numpy.ones((500, 64), "float32")).shape, flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as child:

        def activity():
            time.sleep(0.3)
            tasks = sorted(Path(f"/proc/{child.pid}/task").glob("*/status"))
            return [re.findall(r"State:\s+(\w)|switches:\s+(\d+)", t.read_text()) for t in tasks]

        child.stdout.readline()
        seen = next(now for now in (activity() for _ in range(99)) if now == activity())
        child.communicate(b"\n")
    assert len(seen) >= 4
    assert {thread[0][0] for thread in seen} == {"S"}


def test_two_processes_that_map_a_file_share_one_copy_of_the_weights(tmp_path):
    path, x = tmp_path / "m.flam", randn(1, 2048)
    compiled(nn.Linear(2048, 2048), x).save(path)
    model = flambeau.load(path, mmap=True)
    model(x)
    script = f"""if True:
        import flambeau, numpy
        model = flambeau.load("{path}", mmap=True)
        model(numpy.ones((1, 2048), "float32"))
        print(open("/proc/self/smaps").read().partition("{path}")[2])
    """
    mapping = subprocess.check_output([sys.executable, "-c", script], text=True)
    resident, own_share = (int(re.findall(rf"{x}: +(\d+)", mapping)[0]) for x in ("Rss", "Pss"))
    assert resident >= 16 * 1024
    assert own_share < 0.55 * resident


def test_replacing_a_mapped_file_does_no_harm(cli, layer):
    model, x = flambeau.load("m.flam", mmap=True), randn(3, 4)
    torch.export.save(export(torch.neg, x), "other.pt2")
    cli("compile other.pt2 -o m.flam")
    assert_same((model(x), flambeau.load("m.flam")(x)), (layer(x), -x))


@pytest.mark.parametrize("outputs", [512, 4], ids=["other weights", "a shorter file"])
def test_copying_over_a_loaded_file_does_no_harm(tmp_path, outputs):
    layer, x = nn.Linear(512, 512), randn(1, 512)
    compiled(layer, x).save(tmp_path / "live.flam")
    compiled(nn.Linear(512, outputs), x).save(tmp_path / "new.flam")
    model = flambeau.load(tmp_path / "live.flam")
    shutil.copyfile(tmp_path / "new.flam", tmp_path / "live.flam")
    assert_same(model(x), layer(x))


def test_a_damaged_pickle_is_refused():
    data = bytearray(pickle.dumps(compiled(nn.Linear(512, 512), randn(1, 512))))
    data[len(data) // 2] ^= 0x40
    with pytest.raises(flambeau.FormatError, match="damaged"):
        pickle.loads(data)


def test_a_save_removes_what_a_killed_one_left_but_not_one_under_way(layer):
    script = """if True:
        import flambeau, resource, signal
        model = flambeau.load("m.flam")
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
        model.save("killed.flam")
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGXFSZ
    assert len(list(Path().glob(".*.partial"))) == 1
    with Path(".flambeau-1-0.partial").open("w") as under_way:
        fcntl.flock(under_way, fcntl.LOCK_EX)
        flambeau.load("m.flam").save("copy.flam")
    assert sorted(os.listdir()) == [".flambeau-1-0.partial", "copy.flam", "m.flam", "m.pt2"]


def test_a_failed_allocation_leaves_the_model_usable():
    model = compiled(lambda x: x[:, None, None] * x[:, None] * x, randn(3), dynamic=True)
    with pytest.raises(flambeau.Error, match="out of memory"):
        model(torch.ones(1 << 17))
    assert_same(model(torch.ones(2)), torch.ones(2, 2, 2))


def test_a_full_disk_is_an_error_and_loses_nothing(layer):
    """A quota on the size of files makes a write fail halfway, as a full disk does."""
    model, x = flambeau.load("m.flam"), randn(3, 4)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
    try:
        with pytest.raises(flambeau.Error, match=r"cannot write m\.flam: File too large"):
            model.save("m.flam")
        done = subprocess.run(["flambeau", "compile", "m.pt2", "-o", "m.flam"], capture_output=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (done.returncode, b"File too large" in done.stderr) == (1, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert_same(model(x), layer(x))
