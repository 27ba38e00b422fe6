"""Builds and runs C++ programs outside the checkout, for x86-64 or for ARM."""

import os
import shutil
import subprocess
from pathlib import Path

from support import TARGET

ROOT = Path(__file__).parents[3]
IS_ARM = TARGET == "aarch64"
PROCESSOR = "aarch64" if IS_ARM else "x86_64"


def runtime_archive(folder):
    """One of scripts/make-runtime if FLAMBEAU_TEST_ARCHIVES names its folder, or a stand-in."""
    if "FLAMBEAU_TEST_ARCHIVES" in os.environ:
        (archive,) = Path(os.environ["FLAMBEAU_TEST_ARCHIVES"]).glob(f"*-{PROCESSOR}.tar.gz")
        return Path(shutil.copy(archive, folder))
    build = ROOT / "build" / ("aarch64" if IS_ARM else "default")
    name = f"flambeau-runtime-{shell('flambeau --version').split()[-1]}-linux-{PROCESSOR}"
    shell(f"cmake --install {build} --component Runtime --prefix {folder}/{name}")
    shell(f"tar -C {folder} --remove-files -I 'gzip -1' -cf {folder}/{name}.tar.gz {name}")
    return folder / f"{name}.tar.gz"


def shell(line, **options):
    done = subprocess.run(line, shell=True, capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


def build(folder):
    """With CMake, against the runtime's archive alone."""
    (folder / "runtime").mkdir()
    shell(f"tar -C runtime --strip-components 1 -xf {runtime_archive(folder)}", cwd=folder)
    cross = "-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64"
    cross += " -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    options = f"-DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH={folder}/runtime {cross * IS_ARM}"
    shell(f"cmake -B build -G Ninja {options} && ninja -C build", cwd=folder)


def run_alone(program, arguments="", **options):
    """In a root that holds only the program. qemu needs the system's."""
    if IS_ARM:
        return shell(f"qemu-aarch64 {program} {arguments}", **options)
    root = program.with_name("root")
    root.mkdir(exist_ok=True)
    shutil.copy(program, root / "program")
    as_root = "" if os.geteuid() == 0 else "unshare --map-root-user"
    return shell(f"{as_root} /usr/sbin/chroot {root} /program {arguments}", **options)
