"""The wheel itself, as scripts/check-wheel installs it."""

import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import flambeau
import pytest

pytestmark = pytest.mark.installed

PACKAGE = Path(flambeau.__file__).parent
EXAMPLES = Path(__file__).parents[3] / "examples"
EXPECTED = "output_0: 0.0321 0.0871 0.2369 0.6439\n"
SYSTEM = {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s"}


def shell(line, **environment):
    return subprocess.check_output(line, shell=True, text=True, env=os.environ | environment)


def outside_libraries(path):
    found = re.findall(r"(\S+?)\.so\S* => (\S+)", shell(f"ldd {path}"))
    return {name for name, place in found if not place.startswith(sys.prefix)}


def test_it_has_types_and_licences():
    files = {file.name for file in importlib.metadata.files("flambeau")}
    assert {"py.typed", "_runtime.pyi", "_compiler.pyi", "LICENSE"} <= files


def test_it_has_the_licence_of_all_that_it_links_or_bundles():
    bundled = {file.name.split("-")[0] for file in PACKAGE.with_suffix(".libs").iterdir()}
    owners = {"libzip": "libzip", "libzstd": "zstd", "libbz2": "bzip2", "libcrypto": "openssl"}
    linked = ["llvmdev", "lld", "flatbuffers", "nlohmann_json", "cli11", "dlpack", "xxhash"]
    licences = PACKAGE / "share/licenses"
    for name in [*linked, "libstdc++", *(owners[library] for library in bundled)]:
        assert any(file.is_file() for file in (licences / name).rglob("*")), name
    for name in "nanobind", "robin-map":
        assert "Copyright" in (licences / name).read_text()


def test_no_file_looks_for_libraries_where_it_was_built():
    files = [*PACKAGE.parent.glob("flambeau*/**/*.so*"), PACKAGE / "bin/flambeau"]
    paths = re.findall(r"path: \[(.*)\]", shell(f"readelf -d {' '.join(map(str, files))}"))
    assert {place.split("/")[0] for path in paths for place in path.split(":")} == {"$ORIGIN"}


def test_the_command_ends_quietly_when_its_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(["flambeau", "--help"], stdout=writer)
    os.close(writer)
    assert done.returncode == -signal.SIGPIPE


def test_it_needs_only_the_systems_own_libraries():
    libraries = list(PACKAGE.glob("**/*.so"))
    assert len(libraries) == 4
    for library in libraries:
        assert outside_libraries(library) <= SYSTEM | {"libz"}


def test_the_runtime_is_small(tmp_path):
    runtime = shutil.copy(PACKAGE / "lib/libflambeau_runtime.so", tmp_path)
    shell(f"strip {runtime}")
    assert Path(runtime).stat().st_size <= 1_000_000
    assert outside_libraries(runtime) <= SYSTEM


def test_the_examples_build_with_cmake_and_pkg_config(cli):
    cli(f"compile {EXAMPLES}/softmax.ir -o m.flam")
    shell(f"cmake -S {EXAMPLES}/embed -B . -G Ninja -DCMAKE_PREFIX_PATH={PACKAGE} && ninja")
    search = {"PKG_CONFIG_PATH": f"{PACKAGE}/lib/pkgconfig"}
    shared = (
        "$(pkg-config --cflags --libs flambeau) -Wl,-rpath,$(pkg-config --variable=libdir flambeau)"
    )
    static = shell("pkg-config --cflags --libs --static flambeau", **search).strip()
    static = static.replace("-lflambeau_runtime", "-l:libflambeau_runtime.a")
    shell(f"c++ -std=c++17 {EXAMPLES}/embed/embed.cc {shared} -o shared_cpp", **search)
    shell(f"cc {EXAMPLES}/embed/embed.c {static} -o static_c", **search)
    for program in "embed_c", "embed_cpp", "shared_cpp", "static_c":
        assert shell(f"./{program} m.flam") == EXPECTED
        assert ("flambeau_runtime" in shell(f"ldd {program}")) == (
            program in ("embed_c", "shared_cpp")
        )


def test_the_header_does_not_hide_a_newer_dlpack(tmp_path):
    (tmp_path / "dlpack").mkdir()
    (tmp_path / "dlpack/dlpack.h").write_text(
        (PACKAGE / "include/dlpack/bundled.h").read_text() + "\n#define NEWER 1\n"
    )
    (tmp_path / "use.c").write_text("#include <flambeau/flambeau.h>\nNEWER\n")
    assert shell(f"cc -E -P -I{PACKAGE}/include -I{tmp_path} {tmp_path}/use.c").split()[-1] == "1"


USES = {
    "flambeau": f"""
import flambeau, numpy
assert flambeau.compile("{EXAMPLES}/softmax.ir")(numpy.zeros((1, 4), "float32"))[0, 0] == 0.25
""",
    "numba": """
import numba
assert numba.njit(lambda x: x + 1)(2) == 3
""",
    "triton": """
from triton._C.libtriton import llvm
llvm.init_targets()
""",
    "tvm": """
import tvm
from tvm import te
x = te.placeholder((4,))
tvm.compile(te.create_prim_func([x, te.compute((4,), lambda i: x[i] + 1)]), "llvm")
""",
}


@pytest.mark.parametrize("other", ["numba", "triton", "tvm"])
def test_it_works_beside_another_llvm_in_either_order(other):
    for order in ("flambeau", other, "flambeau"), (other, "flambeau", other):
        done = subprocess.run([sys.executable, "-c", "".join(USES[name] for name in order)])
        assert done.returncode == 0


def test_the_ray_example_agrees_with_pytorch():
    rows, error = re.findall(
        r"(\d+) rows, within (\S+)", shell(f"python {EXAMPLES}/ray_batches.py")
    )[0]
    assert (rows, float(error) < 1e-5) == ("1000", True)
