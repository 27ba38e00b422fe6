"""Files that a user stores with a model."""

from pathlib import Path

import flambeau
import pytest


def test_assets_come_back_as_they_were(cli, layer):
    assets = {"labels.txt": b"cat\n\0\xff", "empty": b"", "caf\xe9": bytes(99_999)}
    flambeau.compile("m.pt2", assets=assets).save("python.flam")
    for name, data in zip(["labels.txt", "a", "b"], assets.values(), strict=True):
        Path(name).write_bytes(data)
    cli("compile m.pt2 -o command.flam --asset ./labels.txt --asset empty=a --asset caf\xe9=b")
    for file in "python.flam", "command.flam":
        model = flambeau.load(file)
        assert {name: model.asset(name) for name in assets} == assets
        with pytest.raises(flambeau.InputError, match="no asset 'other'"):
            model.asset("other")


def test_bad_assets_are_refused(cli, layer):
    Path("a").write_text("mine")
    assert "cannot open missing" in cli("compile m.pt2 -o n.flam --asset missing", 1)
    assert "'a' is given twice" in cli("compile m.pt2 -o n.flam --asset a --asset a=m.pt2", 1)
    cli("compile m.pt2 -o a --asset a", 1)
    assert Path("a").read_text() == "mine"
    assert not Path("n.flam").exists()
    for assets in {"a": "text"}, {"a\0": b""}, ["a"]:
        with pytest.raises(flambeau.InputError, match="bytes by name"):
            flambeau.compile("m.pt2", assets=assets)
