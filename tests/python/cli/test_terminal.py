"""Progress, Ctrl-C and help."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path


def write_program(kernels):
    """Each is different, so that compiling takes long."""
    lines = [f"%{i + 1} = softmax(%{i}) {{axis = {i % 2}}}" for i in range(0, 2 * kernels, 2)]
    widen = "%{} = map(%{}) {{shape = [{}, 9], body = a0[i0 % 2, i1]}}"
    body = "\n".join(
        f"{line}\n{widen.format(2 * i + 2, 2 * i + 1, i + 3)}" for i, line in enumerate(lines)
    )
    Path("long.ir").write_text(f'input "x" %0: f32[2, 9] main {{ {body} return (%{2 * kernels}) }}')


def interrupt(command, sign):
    """Runs it on a terminal until it shows `sign`. Gives its status, and all that it showed."""
    ours, theirs = pty.openpty()

    def heed_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    child = subprocess.Popen(command, stderr=theirs, preexec_fn=heed_ctrl_c)
    os.close(theirs)
    shown = b""
    while sign not in shown:
        shown += os.read(ours, 4096)
    child.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):  # The terminal closes with the child.
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    return child.wait(), shown.decode()


def test_ctrl_c_stops_the_command_and_leaves_no_file(cli):
    write_program(3000)
    status, shown = interrupt(["flambeau", "compile", "long.ir", "-o", "m.flam"], b"] scheduling")
    assert (status, os.listdir()) == (-signal.SIGINT, ["long.ir"])
    assert "writing weights" not in shown


def test_ctrl_c_stops_python_inside_the_compiler(cli):
    write_program(3000)
    command = [sys.executable, "-c", "import flambeau; flambeau.compile('long.ir')"]
    status, shown = interrupt(command, b"compiling: ")
    assert status == -signal.SIGINT
    assert "KeyboardInterrupt" in shown


def test_a_pipe_gets_no_progress(cli):
    write_program(20)
    for line in "compile long.ir -o m.flam", "bench m.flam --seconds 0.2", "verify long.ir":
        assert (
            subprocess.run(["flambeau", *line.split()], capture_output=True, check=True).stderr
            == b""
        )


def test_every_command_has_help_with_an_example(cli):
    commands = re.findall(r"^  (\w+)  ", cli("--help").partition("Subcommands")[2], re.MULTILINE)
    assert len(commands) == 10
    for command in commands:
        assert f"Example:\n  flambeau {command} " in cli(f"{command} --help")
