"""One artifact with two methods, objects, effects and custom operators, from Python and from C."""

import re
import subprocess
import sys
from pathlib import Path

import flambeau

HERE = Path(__file__).with_name("without_torch")

EXPECTED = """\
starting from 100 after 0 tokens
seen 0
then 2, at [0, 1]
gaps 4 2 total 106
seen 2
then 3, at [2]
gaps 6 total 112
starting from -1 after 3 tokens
tally_make: a tally cannot start below zero
free pages 0
destroyed at 112
"""


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_python_and_c_give_the_expected_values(tmp_path):
    artifact, program = tmp_path / "m.flam", tmp_path / "run"
    assert output_of(sys.executable, HERE / "build_and_run.py", artifact) == EXPECTED

    runtime = re.findall(r"/\S+/libflambeau_runtime\.so\S*", Path("/proc/self/maps").read_text())[0]
    include = Path(flambeau.__file__).with_name("include")
    search = f"-Wl,-rpath,{Path(runtime).parent}"
    output_of("cc", f"-I{include}", HERE / "run.c", runtime, search, "-o", program)
    assert output_of(program, artifact) == EXPECTED
