"""Files as people save them, and damaged ones."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import flambeau
import numpy as np
import pytest
import safetensors.numpy
import torch
from support import assert_same, export
from torch import randn


def rezip(destination, change=lambda name, data: data, folder=None):
    with (
        zipfile.ZipFile("m.pt2") as old,
        zipfile.ZipFile(destination, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in reversed(old.namelist()):
            place = name if folder is None else folder + name.partition("/")[2]
            new.writestr(place, change(name, old.read(name)))


def test_tensors_give_the_same_result_however_they_were_saved(cli, layer):
    x = randn(7, 4).numpy()
    Path("мои данные").mkdir()
    for name, array, version in [
        ("clean", x, (1, 0)),
        ("second", np.asfortranarray(x), (2, 0)),
        ("third", x.astype(">f4"), (3, 0)),
        ("мои данные/a=b 数", np.asfortranarray(x.astype(">f4")), (1, 0)),
    ]:
        with Path(f"{name}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version)
    np.savez("named.npz", x=x.astype(">f4"))
    np.savez_compressed("small.npz", x=np.asfortranarray(x))
    np.savez("unnamed.npz", x)
    safetensors.numpy.save_file({"x": x}, "x.safetensors", metadata={"by": "someone"})
    options = [f"--input 'x={path}'" for path in Path().glob("**/*.np?")]
    options += [f"--inputs {name}" for name in ("named.npz", "small.npz", "x.safetensors")]
    assert len(options) == 10
    expected = flambeau.load("m.flam")(x)
    for option in options:
        cli(f"run m.flam {option} -o 'мои данные/结果'")
        assert np.array_equal(safetensors.numpy.load_file("мои данные/结果")["output_0"], expected)
    assert np.array_equal(flambeau.load("m.flam")(x.astype(">f4")), expected)


def test_other_tensors_get_a_message_that_says_what_they_are(cli, layer):
    np.save("double.npy", np.zeros((3, 4)))
    np.save("objects.npy", np.array([{}], object))
    np.save("records.npy", np.zeros(3, [("a", "f4")]))
    np.savez("two.npz", a=1, b=2)
    torch.save(randn(3, 4), "x.pt")
    for name, message in {
        "double.npy": "expected dtype float32, got float64",
        "objects.npy": "pickled objects, which are never loaded",
        "records.npy": "holds records",
        "two.npz": "holds 2 tensors",
        "x.pt": "a torch.save file is never loaded",
    }.items():
        assert message in cli(f"run m.flam --input x={name} -o out", status=1)


def test_archives_give_the_same_model_however_they_were_saved(cli, layer):
    def from_a_gpu(name, data):
        if not name.endswith(".json"):
            return data
        text = json.dumps(json.loads(data))
        assert "constants" in name or '"type": "cpu", "index": null' in text
        return text.replace('"type": "cpu", "index": null', '"type": "cuda", "index": 0')

    shutil.copy("m.pt2", "模型 (copy).bin")
    rezip("compressed.pt2")
    rezip("nested.zip", folder="my models/модель/")
    rezip("gpu.pt2", from_a_gpu)
    for name in "模型 (copy).bin", "compressed.pt2", "nested.zip", "gpu.pt2":
        cli(f"compile '{name}' -o 'нов ый.flam'")
        assert Path("нов ый.flam").read_bytes() == Path("m.flam").read_bytes()
        x = randn(3, 4)
        assert_same(flambeau.compile(name)(x), layer(x))


def test_a_flipped_bit_in_an_archive_is_found(layer):
    whole = Path("m.pt2").read_bytes()
    for part in layer.linear.weight.numpy().tobytes(), b"aten.relu":
        damaged = bytearray(whole)
        damaged[whole.index(part) + 6] ^= 0x01
        Path("bad.pt2").write_bytes(damaged)
        with pytest.raises(flambeau.FormatError, match=r"bad\.pt2.*damaged"):
            flambeau.compile("bad.pt2")


def test_an_output_keeps_its_mode_and_is_written_through_links(cli, layer):
    Path("kept").mkdir()
    Path("kept/v1.flam").touch()
    Path("kept/v1.flam").chmod(0o640)
    Path("kept/current").symlink_to("v1.flam")
    Path("link").symlink_to("kept/current")
    Path("dangling").symlink_to("kept/v2.flam")
    Path("circle").symlink_to("circle")
    cli("compile m.pt2 -o link")
    flambeau.load("m.flam").save("dangling")
    assert all(Path(name).is_symlink() for name in ("link", "kept/current", "dangling"))
    assert {Path(f"kept/v{i}.flam").read_bytes() for i in (1, 2)} == {Path("m.flam").read_bytes()}
    assert Path("kept/v1.flam").stat().st_mode & 0o777 == 0o640
    assert "circle" in cli("compile m.pt2 -o circle", status=1)


def test_written_safetensors_are_aligned(cli):
    x = randn(3)
    torch.export.save(export(lambda x: (x > 0, x.half(), x, x.double()), x), "m.pt2")
    np.save("x.npy", x.numpy())
    cli("compile m.pt2 -o m.flam")
    cli("run m.flam --input args_0=x.npy -o out")
    data, tensors = Path("out").read_bytes(), safetensors.numpy.load_file("out")
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        assert (start + entry["data_offsets"][0]) % tensors[name].itemsize == 0
    assert np.array_equal(tensors["output_3"], x.double())


def test_nothing_is_unpickled(cli, layer):
    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    rezip("sample.pt2", lambda name, data: pickle.dumps(Trap()) if name.endswith(".pt") else data)
    flambeau.compile("sample.pt2")
    rezip("weight.pt2", lambda _, data: data.replace(b'"use_pickle": false', b'"use_pickle": true'))
    with pytest.raises(flambeau.UnsupportedError, match="is a pickled object"):
        flambeau.compile("weight.pt2")
    assert not Path("sprung").exists()


def test_input_past_a_limit_is_refused(cli, layer):
    with zipfile.ZipFile("bomb.pt2", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("m/data/weights/model_weights_config.json", "{}")
        archive.writestr("m/models/model.json", bytes(1 + (1 << 28)))
    assert "limit of 268435456 bytes" in cli("compile bomb.pt2 -o out", status=1)
    for header, message in (
        (b"[" * 999, "limit of 200 levels"),
        (b" " * (1 << 25), "limit of 16777216"),
    ):
        Path("x").write_bytes(len(header).to_bytes(8, "little") + header)
        assert message in cli("run m.flam --inputs x -o out", status=1)


def test_damage_is_found_in_any_variants_code_and_in_weights(cli, layer):
    cli("compile m.pt2 -o m.flam --target x86-64-v3,aarch64")
    whole = Path("m.flam").read_bytes()

    def damaged(position):
        Path("bad.flam").unlink(missing_ok=True)
        Path("bad.flam").write_bytes(
            whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        )
        return "bad.flam"

    for position in whole.index(b"\x7fELF"), whole.rindex(b"\x7fELF"), len(whole) - 99:
        with pytest.raises(flambeau.FormatError, match="damaged"):
            flambeau.load(damaged(position))
    flambeau.load(damaged(whole.index(layer.linear.bias.numpy().tobytes())), verify=False)
    for mmap in (False, True):
        with pytest.raises(flambeau.FormatError, match=r"bad\.flam: the file is damaged"):
            flambeau.load("bad.flam", mmap=mmap)
    assert "damaged" in cli("bench bad.flam", status=1)
    assert "damaged" in cli("inspect bad.flam --verify", status=1)
    Path("short.flam").write_bytes(whole[:-1])
    with pytest.raises(flambeau.FormatError, match="truncated"):
        flambeau.load("short.flam")
