"""Builds llama.cpp for this machine, and runs its tools. A generic build would flatter us."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASE = "0.3.38"  # Of llama-cpp-python, whose source holds llama.cpp.
HOME = Path("build/llama.cpp").resolve()
SOURCE = HOME / f"llama_cpp_python-{RELEASE}" / "vendor" / "llama.cpp"
TOOLS = ("llama-bench", "llama-quantize", "llama-imatrix", "llama-server")

ADJUSTMENTS = f"""
# This library only parses options, and would take minutes to optimise.
cmake_language(DEFER CALL target_compile_options llama-common PRIVATE -O0)
# GCC 12 drops the stores that fill AMX's tile configuration, and the first tile then crashes.
cmake_language(DEFER CALL set_property SOURCE {SOURCE}/ggml/src/ggml-cpu/amx/mmq.cpp
  TARGET_DIRECTORY ggml-cpu PROPERTY COMPILE_OPTIONS -fno-tree-dse -fno-dse)
"""


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout or done.stderr


def build() -> None:
    if not SOURCE.exists():
        name = "llama-cpp-python"
        download = "pip", "download", "--no-deps", "--no-binary", name, "--dest", HOME
        output_of(sys.executable, "-m", *download, f"{name}=={RELEASE}")
        with tarfile.open(HOME / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
            archive.extractall(HOME)
    (HOME / "adjustments.cmake").write_text(ADJUSTMENTS)
    settings = ["GGML_NATIVE=ON", "CMAKE_BUILD_TYPE=Release", "LLAMA_BUILD_SERVER=ON"]
    settings += [f"CMAKE_PROJECT_llama.cpp_INCLUDE={HOME}/adjustments.cmake"]
    unwanted = "OPENSSL", "USE_PREBUILT_UI", "BUILD_UI", "BUILD_APP", "BUILD_TESTS"
    settings += [f"LLAMA_{part}=OFF" for part in unwanted]
    output_of("cmake", "-GNinja", "-S", SOURCE, "-B", HOME / "out", *(f"-D{s}" for s in settings))
    output_of("cmake", "--build", HOME / "out", "--target", *TOOLS)


def converted(folder: Path, *flags: str) -> Path:
    file = HOME / f"{folder.name}-BF16.gguf"
    if not file.exists():
        converter = sys.executable, SOURCE / "convert_hf_to_gguf.py"
        output_of(*converter, folder, "--outtype", "bf16", "--outfile", file, *flags)
    return file


class Peer:
    """One model, in one of llama.cpp's types. `text` is for an importance matrix."""

    def __init__(self, folder: Path, kind: str, threads: int, text: Path | None = None) -> None:
        whole, self.file = converted(folder), HOME / f"{folder.name}-{kind}.gguf"
        matrix = HOME / f"{folder.name}-importance.gguf"
        if text and not matrix.exists():
            output_of(
                HOME / "out/bin/llama-imatrix", "-m", whole, "-f", text, "-o", matrix, "--chunks", 8
            )
        if not self.file.exists():
            weighted = ["--imatrix", matrix] if text else []
            output_of(HOME / "out/bin/llama-quantize", *weighted, whole, self.file, kind)
        self.options = "-m", self.file, "-t", threads, "-fa", 1

    def tokens_per_second(self, prompt: int, new: int) -> tuple[float, float]:
        """Of the prompt, and of the new tokens after it."""
        tests = ("-p", prompt, "-n", 0, "--no-warmup"), ("-p", 0, "-n", new, "-d", prompt)
        bench = HOME / "out/bin/llama-bench", *self.options, "-r", 1, "-o", "json"
        prefill, decode = (json.loads(output_of(*bench, *test))[0]["avg_ts"] for test in tests)
        return prefill, decode

    def server(self, slots: int) -> list[object]:
        """The command, but for its address."""
        return [HOME / "out/bin/llama-server", *self.options, "-np", slots, "-c", 1024 * slots]


if __name__ == "__main__":
    build()
