from types import SimpleNamespace

import flambeau
import pytest
from support.language import END, byte_tokenizer, save_tiny
from support.parrot import save_parrot


def compiled(factory, name, save):
    """A model's folder, its saved file, what `save` returns for the folder, and our model."""
    folder, file = factory.mktemp(name), factory.mktemp("saved") / f"{name}.flam"
    model = save(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAMBEAU_CACHE", str(file.with_name("cache")))
        llm = flambeau.llm.compile(folder, threads=2)
    llm.save(file)
    return SimpleNamespace(folder=folder, file=file, model=model, llm=llm)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama whose tokens are bytes."""

    def save(folder):
        byte_tokenizer().save_pretrained(folder)
        sizes = {"vocab_size": 257, "max_position_embeddings": 7100}
        return save_tiny(folder, "llama", **sizes, tie_word_embeddings=True, eos_token_id=END)

    return compiled(tmp_path_factory, "tiny", save)


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    return compiled(tmp_path_factory, "parrot", save_parrot)


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A BERT with prompts that are not pooled, a dense layer and normalised vectors."""
    from sentence_transformers.sentence_transformer import modules
    from support.encoders import save_embedder

    def save(folder):
        more = modules.Dense(32, 12), modules.LayerNorm(12), modules.Normalize()
        prompts = {
            "prompts": {"query": "q q ", "document": "d "},
            "default_prompt_name": "document",
        }
        return save_embedder(folder, "bert", "mean", *more, include_prompt=False, **prompts)

    return compiled(tmp_path_factory, "embedder", save)


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    from support.encoders import save_classifier

    return compiled(tmp_path_factory, "reranker", lambda x: save_classifier(x, "bert", 1))


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    from support.speech import save_tiny_whisper

    def save(folder):
        byte_tokenizer().save_pretrained(folder)
        return save_tiny_whisper(folder)

    return compiled(tmp_path_factory, "whisper", save)
