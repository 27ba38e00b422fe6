"""The pipelines in examples/. Each compares itself with PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[3] / "examples"


def run(name, folder, *args):
    command = [sys.executable, EXAMPLES / f"{name}.py", "m.flam", *args]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_waveform_to_whispers_states(tmp_path):
    assert "States of [1500, 384]" in run("whisper_encoder", tmp_path)


def test_a_photograph_to_boxes(tmp_path):
    clock = Image.new("RGB", (453, 371), "skyblue")
    pen = ImageDraw.Draw(clock)
    pen.ellipse((120, 80, 330, 290), "white", "black", 8)
    pen.line((225, 105, 225, 185, 280, 205), "black", 6)
    clock.save(tmp_path / "clock.png")
    printed = run("detect_objects", tmp_path, "clock.png", "0.004")
    assert "% kite at [120.0, 83.0, 330.0, 289.0]" in printed  # The box, if not the name.


def test_a_step_of_diffusion(tmp_path):
    assert "At time 0 it is 0.000" in run("diffusion_step", tmp_path)
