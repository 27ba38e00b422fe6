from types import SimpleNamespace

import flambeau
import pytest
from support.language import END, byte_tokenizer, save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama whose tokens are bytes: its folder, its saved file, transformers' model, and ours."""
    folder, file = tmp_path_factory.mktemp("tiny"), tmp_path_factory.mktemp("saved") / "tiny.flam"
    sizes = {"vocab_size": 257, "max_position_embeddings": 7100}
    model = save_tiny(folder, "llama", **sizes, tie_word_embeddings=True, eos_token_id=END)
    byte_tokenizer().save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAMBEAU_CACHE", str(file.with_name("cache")))
        llm = flambeau.llm.compile(folder, threads=2)
    llm.save(file)
    return SimpleNamespace(folder=folder, file=file, model=model, llm=llm)
