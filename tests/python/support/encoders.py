"""Tiny embedding models, rerankers and classifiers with random weights."""

import string

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SIZES = {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 200, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
FAMILIES = {
    "bert": {},
    "mpnet": {},  # It computes attention itself, with a bias for each distance.
    "xlm-roberta": {},
    "modernbert": {"local_attention": 16, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": GROUPED,
    "gemma3_text": GROUPED | {"sliding_window": 20, "use_bidirectional_attention": True},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
}
TEXTS = ["a b c", "", "b " * 70, "c <pad> a", "d e " * 200, "A"]


def letter_tokenizer(has_types):
    names = ["<s>", "<pad>", "</s>", "<unk>", *string.ascii_lowercase]
    inner = Tokenizer(models.WordLevel({x: i for i, x in enumerate(names)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        **{"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"},
        model_max_length=151,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * has_types],
    )


@torch.no_grad()
def save_encoder(folder, family, auto=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = auto.from_config(config).eval()
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    letter_tokenizer(has_types=family == "bert").save_pretrained(folder)
    return str(folder)


def save_classifier(folder, family, labels, **changes):
    auto = transformers.AutoModelForSequenceClassification
    return save_encoder(folder, family, auto, num_labels=labels, **changes)


def save_embedder(folder, family, pooling="mean", *more, include_prompt=True, **settings):
    steps = [modules.Transformer(save_encoder(folder, family))]
    steps += [modules.Pooling(32, pooling, include_prompt), *more]
    model = SentenceTransformer(modules=steps, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model
