"""Follows the tutorial, with its own pretrained model."""

import subprocess
from pathlib import Path

import pytest
from support.listings import listings_of
from support.programs import run_alone, runtime_archive

FILES = {"cpp": "sentiment.cc", "cmake": "CMakeLists.txt"}


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runtime_archive(tmp_path)
    names = {}
    for language, text in listings_of("docs/tutorial.md"):
        if language == "python":
            exec(text, names)
        elif language == "sh":
            printed = subprocess.check_output(["bash", "-ec", text], text=True)
        else:
            Path(FILES[language]).write_text(text)
    assert len(Path("sentiment.cc").read_text().splitlines()) < 30

    def expected(text):
        return names["model"](**names["tokenizer"](text, return_tensors="pt")).logits.softmax(1)[
            0, 1
        ]

    assert float(printed.split()[-2]) > 0.99
    for text in "a charming little story", "unwatchably dull", "":
        chance = float(run_alone(tmp_path / "build/sentiment", text).split()[0])
        assert chance == pytest.approx(float(expected(text)), abs=0.01)
