"""Tiny models that take images, with random weights, and their processors."""

import base64
import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image

from support.language import TINY, byte_tokenizer

MARKS = ["<image>", "<open>", "<close>", "<video>", "<break>", "<pad>"]
IMAGE, OPEN, CLOSE, VIDEO = range(257, 261)
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 32, "patch_size": 8}
GRID_VIT = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 8}
GRID_VIT |= {"out_hidden_size": 64}
GRID = {
    "text_config": TINY | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": OPEN,
    "vision_end_token_id": CLOSE,
}
CONFIGS = {
    # An image is cut into tiles.
    "idefics3": {
        "text_config": TINY,
        "vision_config": VIT,
        "image_token_id": IMAGE,
        "pad_token_id": 0,
    },
    # An image's tokens see one another.
    "gemma3": {
        "text_config": TINY
        | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": VIT,
        "mm_tokens_per_image": 16,
        "image_token_index": IMAGE,
    },
    # The other three take an image at about its own size.
    "mistral3": {
        "text_config": TINY,
        "vision_config": VIT | {"model_type": "pixtral", "head_dim": 16, "image_size": 64},
        "image_token_index": IMAGE,
    },
    "qwen2_5_vl": GRID
    | {"vision_config": GRID_VIT | {"window_size": 32, "fullatt_block_indexes": [1]}},
    "qwen3_vl": GRID
    | {
        "vision_config": GRID_VIT | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    },
}


def processor_for(family):
    placeholder = {"gemma3": "<open>"}.get(
        family, "<open><image><close>" if "qwen" in family else "<image>"
    )
    template = (
        "{% for m in messages %}[{{ m.role }}]{% for x in m.content %}"
        f"{{{{ x.text if x.type == 'text' else '{placeholder}' }}}}"
        "{% endfor %}{% endfor %}[assistant]"
    )
    inner = byte_tokenizer().backend_tokenizer
    inner.add_special_tokens(MARKS)
    names = {
        "image_token": "<image>",
        "video_token": "<video>",
        "boi_token": "<open>",
        "eoi_token": "<close>",
    }
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, extra_special_tokens=names, pad_token="<pad>"
    )
    common = {"tokenizer": tokenizer, "chat_template": template}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
        )
        return transformers.Idefics3Processor(images, image_seq_len=4, **common)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        return transformers.Gemma3Processor(images, image_seq_length=16, **common)
    if family == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8)
        marks = {
            "image_token": "<image>",
            "image_break_token": "<break>",
            "image_end_token": "<close>",
        }
        return transformers.PixtralProcessor(
            images, patch_size=8, spatial_merge_size=2, **marks, **common
        )
    images = transformers.Qwen2VLImageProcessor(
        patch_size=8, size={"shortest_edge": 256, "longest_edge": 9000}
    )
    kind = (
        transformers.Qwen3VLProcessor if family == "qwen3_vl" else transformers.Qwen2_5_VLProcessor
    )
    return kind(images, video_processor=transformers.Qwen2VLVideoProcessor(), **common)


@torch.no_grad()
def save_tiny_vision(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]))
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor_for(family).save_pretrained(folder)
    return model.eval(), transformers.AutoProcessor.from_pretrained(folder)


def noise(height, width, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def data_url(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def chat_about(*items):
    """Each item is a text, a data URL or a PIL image."""

    def part(item):
        if not isinstance(item, str):
            return {"type": "image", "image": item}
        is_url = item.startswith(("data:", "http:"))
        return (
            {"type": "image_url", "image_url": {"url": item}}
            if is_url
            else {"type": "text", "text": item}
        )

    return [{"role": "user", "content": list(map(part, items))}]
