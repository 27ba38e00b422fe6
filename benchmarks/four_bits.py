"""Measures what each quantised form costs a pretrained model, beside llama.cpp's usual files. Then
times decoding from checkpoints that are published quantised, beside our own forms."""

import json
import shutil
from pathlib import Path
from statistics import median

import flambeau
import llama_cpp
import safetensors.torch
import torch
import transformers
from flambeau.llm import LLM
from llm import LARGE, TEXT, THREADS, checkpoint, tokens_per_second
from tables import file_bytes, parser_for, quieten, table, write_page

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
WINDOWS, WINDOW, SKIPPED = 4, 384, 128
FORMS = [
    {"quantize": "int4"},
    {"quantize": "w4a8"},
    {"quantize": "w4a8", "cache_dtype": "int8"},
    {"quantize": "int8"},
]


@torch.no_grad()
def quality(name: str) -> list[list[str]]:
    folder = flambeau.llm._hub.find(name, None).folder
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT.read_text()).input_ids
    windows = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
    expected = model(windows).logits[:, SKIPPED:].log_softmax(-1)

    def row(label: str, llm: LLM, size: int) -> list[str]:
        def logits(window: list[int]) -> torch.Tensor:
            cache = llm.new_cache(WINDOW)
            return torch.from_numpy(llm.forward(cache, {cache.add(): window}, every=True))

        ours = torch.stack(list(map(logits, windows.tolist())))[:, SKIPPED:].log_softmax(-1)
        divergence = (expected.exp() * (expected - ours)).sum(-1).mean()
        same = (ours.argmax(-1) == expected.argmax(-1)).float().mean()
        cells = [
            f"{divergence:.4f}",
            f"{same:.1%}",
            f"{size / 1e6:.0f}",
            f"{8 * size / model.num_parameters():.2f}",
        ]
        print(label, *cells, sep=" | ", flush=True)
        return [f"{name.split('-')[1]}, {label}", *cells]

    rows = []
    for options in FORMS:
        llm = flambeau.llm.compile(folder, **options)
        label = options["quantize"] + ", int8 cache" * ("cache_dtype" in options)
        rows.append(row(label, llm, file_bytes(llm)))
    for kind in ("IQ4_XS", "Q4_K_M") if name == MODELS[-1] else ():
        file = llama_cpp.Peer(folder, kind, THREADS, text=Path("docs/architecture.md")).file
        rows.append(row(f"llama.cpp's {kind}", flambeau.llm.compile(file), file.stat().st_size))
    return rows


def published(source: Path, method: str) -> Path:
    """A checkpoint of random codes. Its embedding stays in bfloat16, as in published ones."""
    folder, tensors = source.with_name(f"{source.name}-{method}"), {}
    if folder.exists():
        return folder
    for name, x in safetensors.torch.load_file(source / "model.safetensors").items():
        if "_proj" not in name:
            tensors[name] = x
            continue
        (rows, depth), stem = x.shape, name.removesuffix("weight")
        if method == "fp8":
            tensors[name] = (x * 4000).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((rows // 128, depth // 128), 1 / 4000)
            continue
        for part, shape in ("qweight", (depth // 8, rows)), ("qzeros", (depth // 128, rows // 8)):
            tensors[stem + part] = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
        tensors[f"{stem}scales"] = torch.full((depth // 128, rows), 0.003).half()
        # Layers with one input have one order.
        order = torch.randperm(depth, generator=torch.Generator().manual_seed(depth))
        tensors[f"{stem}g_idx"] = order.int() // 128
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def decoding(rounds: int) -> list[list[str]]:
    large, rows = checkpoint("1B", **LARGE), []
    own = {form: flambeau.llm.compile(large, form, threads=THREADS) for form in ("int4", "int8")}
    cases = [
        (f"GGUF {kind}", llama_cpp.Peer(large, kind, THREADS).file)
        for kind in ("Q4_0", "Q4_K_M", "Q8_0")
    ]
    cases += [("GPTQ, act-order", published(large, "gptq")), ("FP8", published(large, "fp8"))]
    for label, path in cases:
        llm, form = flambeau.llm.compile(path, threads=THREADS), "int8" if "8" in label else "int4"
        speeds = [[tokens_per_second(x, 16)[1] for x in (llm, own[form])] for _ in range(rounds)]
        size = (path if path.is_file() else path / "model.safetensors").stat().st_size
        rows.append(
            [
                label,
                f"{file_bytes(llm) / size:.2f}x",
                f"{median(a / b for a, b in speeds):.2f}x {form}",
            ]
        )
        print(*rows[-1], sep=" | ", flush=True)
    return rows


def main() -> None:
    parser = parser_for(__doc__, "four-bits")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    quieten()
    llama_cpp.build()
    speeds = [
        ["Checkpoint of 1B", "Our file over the checkpoint", "Decoding"],
        *decoding(options.rounds),
    ]
    errors = [["SmolLM2", "KL divergence", "Same top token", "MB", "Bits for each weight"]]
    errors += [row for name in MODELS for row in quality(name)]
    method = (
        f"The divergence is from float32, over {WINDOWS * (WINDOW - SKIPPED):,} tokens of the GPL. "
        "llama.cpp's files are made with an importance matrix, from 4,096 tokens of this manual. "
        "They run in Flambeau with 16-bit activations, which leaves out llama.cpp's own rounding "
        "of activations. The model's rows are no multiple of 256 long, so llama.cpp stores most of "
        "its tensors in other types than the file's name says."
    )
    parts = [table(errors), method, table(speeds)]
    write_page(options.output, THREADS, parts)


if __name__ == "__main__":
    main()
