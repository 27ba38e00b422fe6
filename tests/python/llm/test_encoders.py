"""Embedding models, rerankers and classifiers, against sentence-transformers and transformers."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import flambeau
import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import GPU_TARGET, TARGET
from support.encoders import TEXTS, save_classifier, save_embedder, save_encoder


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("mpnet", "mean"),
        ("xlm-roberta", "cls"),
        ("modernbert", ("max", "mean_sqrt_len_tokens", "weightedmean")),
        ("qwen3", "lasttoken"),
        ("gemma3_text", "mean"),
    ],
)
def test_a_family_gives_the_same_vectors_with_no_padding(family, pooling, tmp_path):
    theirs = save_embedder(tmp_path, family, pooling)
    llm = flambeau.llm.compile(tmp_path, target=TARGET)
    assert_close(ours := llm.embed(TEXTS), theirs.encode(TEXTS))
    tokens = sum(len(llm.encode(x)) for x in TEXTS)
    assert llm.statistics() == {"steps": 1, "prompt_tokens": tokens, "waiting": 0}
    assert TARGET == GPU_TARGET or np.array_equal(ours, [llm.embed(x) for x in TEXTS])


def test_prompts_and_further_layers_come_from_the_files(embedder):
    llm, theirs = embedder.llm, embedder.model
    assert_close(llm.embed(TEXTS), theirs.encode(TEXTS))
    for options in {"prompt_name": "query"}, {"prompt": "z z z "}, {"prompt": ""}:
        assert_close(llm.embed(TEXTS[2:], **options), theirs.encode(TEXTS[2:], **options))
    shorter = theirs.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    assert_close(llm.embed(TEXTS, dimensions=5), shorter)
    assert llm.embed([]).shape == (0, 12)
    assert np.array_equal(llm.embed(llm.encode("a b")), llm.embed("a b", prompt=""))
    assert np.array_equal(pickle.loads(pickle.dumps(llm)).embed("a"), llm.embed("a"))


def test_older_files_and_a_shorter_vector_are_obeyed(tmp_path):
    save_embedder(tmp_path, "bert", truncate_dim=8)
    (tmp_path / "sentence_bert_config.json").unlink()
    (tmp_path / "sentence_roberta_config.json").write_text(
        '{"max_seq_length": 9, "do_lower_case": true}'
    )
    theirs = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_close(flambeau.llm.compile(tmp_path).embed(TEXTS), theirs)


def test_threads_share_steps_and_get_the_same_bits(embedder):
    batches = [[" ".join("abc"[n % 3] * n) for n in range(first, 90, 7)] for first in range(7)]
    expected = [np.stack([embedder.llm.embed(x) for x in batch]) for batch in batches]
    with ThreadPoolExecutor(7) as pool:
        assert all(map(np.array_equal, pool.map(embedder.llm.embed, batches * 3), expected * 3))


def test_bad_input_is_named(embedder, tiny):
    llm = embedder.llm
    for bad, message in [
        (lambda: llm.embed(TEXTS, truncate=False), "403 tokens, and the model takes 151"),
        (lambda: llm.embed(["a", None]), "expected a text, got None"),
        (lambda: llm.embed("\ud800"), "not valid Unicode"),
        (lambda: llm.embed([5, 6]), "another tokenizer's"),
        (lambda: llm.embed([0, 99, 2]), "no token 99"),
        (lambda: llm.embed("a", prompt_name="other"), "no prompt named 'other'"),
        (lambda: llm.embed([0, 5, 2], prompt="a"), "not before token ids"),
        (lambda: llm.embed("a", dimensions=13), "from 1 to 12"),
        (lambda: llm.generate("a"), "cannot generate; it can embed"),
        (lambda: llm.score("a", ["b"]), "cannot score"),
        (lambda: tiny.llm.embed("a"), "cannot embed"),
    ]:
        with pytest.raises(flambeau.InputError, match=message):
            bad()


def test_a_reranker_cuts_pairs_and_scores_them_as_a_cross_encoder(reranker):
    theirs = CrossEncoder(str(reranker.folder), device="cpu")
    for query in "a b", "e " * 100, "e d " * 300:
        assert_close(reranker.llm.score(query, TEXTS), theirs.predict([(query, x) for x in TEXTS]))


@pytest.mark.parametrize(
    ("family", "changes", "steps"),
    [
        ("xlm-roberta", {"problem_type": "multi_label_classification"}, 1),
        ("modernbert", {"classifier_pooling": "mean"}, 1),
        ("qwen3", {"pad_token_id": 2}, 1),  # It reads the token before the last.
        ("deberta-v2", {}, len(TEXTS)),  # Its texts cannot share a step.
    ],
)
def test_a_classifier_gives_the_pipelines_probabilities(family, changes, steps, tmp_path):
    folder = save_classifier(tmp_path, family, 3, **changes)
    llm = flambeau.llm.compile(folder, target=TARGET)
    made = transformers.pipeline("text-classification", folder, top_k=None)(TEXTS, truncation=True)
    scores = [{x["label"]: x["score"] for x in each} for each in made]
    assert_close(llm.classify(TEXTS), [[x[label] for label in llm.labels] for x in scores])
    assert llm.statistics()["steps"] == steps


def test_a_plain_encoder_is_pooled_by_its_mean_and_may_be_quantised(tmp_path):
    folder = save_encoder(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    llm = flambeau.llm.compile(folder, "w8a8")
    ours, theirs = llm.embed(TEXTS), SentenceTransformer(folder, device="cpu").encode(TEXTS)
    assert 0 < np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)
    assert np.array_equal(ours, [llm.embed(x) for x in TEXTS])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda x: [*x, {"type": "my.Own", "path": "own"}], "module my.Own"),
        ("modules.json", lambda x: [*x, {"type": "x", "path": "../y"}], "outside its folder"),
        ("2_Dense/config.json", lambda x: x | {"module_output_name": "scores"}, "works on scores"),
        ("1_Pooling/config.json", lambda x: x | {"pooling_mode": "median"}, "pools by median"),
        ("2_Dense/config.json", lambda x: x | {"activation_function": "os.abort"}, "os.abort"),
    ],
)
def test_a_step_that_is_not_understood_is_refused(embedder, tmp_path, file, change, message):
    path = shutil.copytree(embedder.folder, tmp_path / "m") / file
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(flambeau.Error, match=message):
        flambeau.llm.compile(tmp_path / "m")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_a_pretrained_model_gives_the_same_vectors(name):
    texts = ["Paris lies on the Seine.", "", "word " * 700]
    assert_close(flambeau.llm.compile(name).embed(texts), SentenceTransformer(name).encode(texts))
