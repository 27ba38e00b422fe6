"""`flambeau chat` and `flambeau compile`, which hand a language model over to Python."""

import os
import re
import subprocess
import sys

import flambeau


def chat(*arguments, **options):
    command = ["flambeau", "chat", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_chat_has_a_system_prompt_can_be_cleared_and_shows_its_speed(tiny):
    done = chat(tiny.file, "--system=Hm", "--max-new-tokens=9", input="hi\n/clear\nhi\n")
    messages = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "hi"}]
    assert done.stdout.splitlines() == f"{tiny.llm.generate(messages, 9)}\n".splitlines() * 2
    assert re.fullmatch(r"(\[9 tokens, [\d.]+ tokens/s, cut short\]\n){2}", done.stderr)


def test_piped_input_joins_the_prompt_and_reasoning_stays_out_of_the_output(parrot, tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit('the folder was on the path')")
    done = chat(parrot.file, "Do this:", input="\ufeffThink.\r\n", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("Four.\n", "Hmm.\n")


def test_compile_takes_a_folder(embedder, cli, monkeypatch):
    monkeypatch.setenv("FLAMBEAU_CACHE", str(embedder.file.with_name("cache")))
    cli(f"compile {embedder.folder} -o m.flam")
    assert flambeau.llm.load("m.flam").embed("a").tolist() == embedder.llm.embed("a").tolist()
    assert "cannot generate; it can embed" in cli("chat m.flam Hello", 1)
    assert "--reference: it is only for" in cli(
        f"compile {embedder.folder} -o m.flam --reference", 2
    )
    assert "only for a language model" in cli("compile m.pt2 -o m.flam --revision main", 2)
    assert "name of its own" in cli("serve m.flam m.flam", 2)


def test_what_is_missing_is_named(tiny):
    done = chat(tiny.file, env={**os.environ, "FLAMBEAU_PYTHON": "/no/python"})
    assert (done.returncode, "name another in FLAMBEAU_PYTHON" in done.stderr) == (1, True)
    for module, command, extra in ("torch", "chat", "llm"), ("uvicorn", "serve", "serve"):
        code = f"import sys; sys.modules['{module}'] = None; from flambeau.llm._command import run;"
        done = subprocess.run(
            [sys.executable, "-c", f"{code} sys.exit(run('{command}'))", tiny.folder],
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert f"pip install '.[{extra}]'" in done.stderr
