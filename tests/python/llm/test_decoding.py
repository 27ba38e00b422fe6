"""A checkpoint's own settings, beam search and translation, against transformers' `generate`."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import flambeau
import pytest
import sentencepiece
import torch
import transformers
from support.language import END, byte_tokenizer, random_ids
from tokenizers import processors

LANGUAGES = ["eng_Latn", "fra_Latn", "deu_Latn"]
SUMMARIES = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "min_length": 9}
SUMMARIES |= {"no_repeat_ngram_size": 2, "forced_bos_token_id": 7, "forced_eos_token_id": END}
GREEDY = [
    {"repetition_penalty": 1.7, "min_new_tokens": 5},
    {"no_repeat_ngram_size": 1, "min_length": 12},
    {"encoder_no_repeat_ngram_size": 1, "forced_bos_token_id": 5},
    {"suppress_tokens": list(range(100, 200)), "begin_suppress_tokens": list(range(100))},
]
BEAMS = [
    {"num_beams": 4, "length_penalty": 0.5},
    {"num_beams": 2, "early_stopping": "never", "repetition_penalty": 1.3},
    {"num_beams": 5, "renormalize_logits": True, "suppress_tokens": list(range(100, 200))},
    {"num_beams": 3, "length_penalty": -1.0, "early_stopping": False},
]


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    """It often ends a reply, and its settings are like those of a model for summaries."""
    folder, file = tmp_path_factory.mktemp("bart"), tmp_path_factory.mktemp("saved") / "m.flam"
    sizes = {"vocab_size": 260, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.5, "eos_token_id": END}
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)).eval()
    model.final_logits_bias[0, END] = 5
    model.generation_config.update(**SUMMARIES)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(template=None)
    tokenizer.add_tokens(LANGUAGES, special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "eng_Latn $A <end>", special_tokens=[("eng_Latn", 257), ("<end>", END)]
    )
    tokenizer.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAMBEAU_CACHE", str(file.with_name("cache")))
        flambeau.llm.compile(folder).save(file)
    return SimpleNamespace(model=model, folder=folder, file=file, llm=flambeau.llm.load(file))


def theirs(model, prompt, count, **options):
    made = model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)
    return made[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("options", [{}, *({"num_beams": 1, **x} for x in GREEDY), *BEAMS])
def test_the_checkpoints_settings_apply_unless_they_are_overridden(bart, options):
    prompts = random_ids(3, 40, 200, 17, 9, 25)
    for count in 4, 30:
        expected = [theirs(bart.model, prompt, count, **options)[0] for prompt in prompts]
        assert bart.llm.generate(prompts, count, **options) == expected
    assert bart.llm.statistics()["free_pages"] == bart.llm.statistics()["pages"]


@pytest.mark.parametrize("options", [*GREEDY[:2], GREEDY[3], *BEAMS])
def test_a_decoder_takes_the_same_options(tiny, options):
    prompts = random_ids(1, 35)
    expected = [theirs(tiny.model, prompt, 20, **options)[0] for prompt in prompts]
    assert tiny.llm.generate(prompts, 20, **options) == expected


def test_a_bad_word_is_never_completed(tiny):
    (prompt,) = random_ids(9)
    words = [(usual := tiny.llm.generate(prompt, 9))[2:4], [usual[6]]]
    reply = tiny.llm.generate(prompt, 9, bad_words_ids=words)
    assert [reply] == theirs(tiny.model, prompt, 9, bad_words_ids=words)
    assert reply[:3] == usual[:3]
    assert reply != usual


def test_several_replies_are_the_best_beams(tiny):
    (prompt,) = random_ids(12)
    expected = theirs(tiny.model, prompt, 6, num_beams=4, num_return_sequences=3)
    assert tiny.llm.generate(prompt, 6, num_beams=4, n=3) == expected
    with pytest.raises(flambeau.InputError, match="4 beams give at most"):
        tiny.llm.generate(prompt, 6, num_beams=4, n=5)


def test_preempted_searches_give_the_same_replies(tiny):
    prompts, options = random_ids(20, 30, 25), {"num_beams": 3, "stop_tokens": [], "logprobs": 1}
    llm = flambeau.llm.load(tiny.file, cache_bytes=30 * 8192)
    assert llm.generate(prompts, 60, **options) == tiny.llm.generate(prompts, 60, **options)
    assert llm.statistics()["preemptions"] > 0


def test_sampling_turns_the_checkpoints_beams_off(bart):
    (prompt,), options = random_ids(20), {"temperature": 1, "seed": 1}
    assert bart.llm.generate(prompt, **options) == bart.llm.generate(prompt, num_beams=1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2, "temperature": 1}, "cannot go with"),
        ({"num_beams": 0}, "num_beams from 1"),
        ({"min_length": -1}, "cannot be negative"),
        ({"suppress_tokens": [260]}, "from 0 to 259"),
        ({"early_stopping": "soon"}, "never"),
        ({"bad_words_ids": [1, 2]}, "lists of token ids"),
        ({"target_language": "fr"}, "codes are like fra_Latn"),
    ],
)
def test_a_bad_option_is_named(bart, options, message):
    with pytest.raises(flambeau.InputError, match=message):
        bart.llm.generate("a", **options)


def test_a_translation_has_the_tokens_of_its_languages(bart):
    prompt = [259, *bart.llm.encode("Guten Tag")[1:]]
    languages = {"source_language": "deu_Latn", "target_language": "fra_Latn"}
    reply = bart.llm.generate("Guten Tag", 12, logprobs=0, **languages)
    assert [reply.tokens] == theirs(bart.model, prompt, 12, forced_bos_token_id=258)
    assert "fra_Latn" not in reply.text


def train_sentencepiece(prefix):
    lines = Path(__file__).read_text().splitlines()
    spm = {"model_type": "bpe", "vocab_size": 190, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=prefix, **spm
    )
    return lines


def test_mbarts_tokenizer_is_read_from_its_sentencepiece_file_alone(tmp_path):
    train_sentencepiece(tmp_path / "sentencepiece.bpe")
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.MBartConfig(vocab_size=300, d_model=32, decoder_start_token_id=2, **sizes)
    transformers.MBartForConditionalGeneration(config).save_pretrained(tmp_path)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("the tokens")
    assert flambeau.llm.compile(tmp_path).encode("the tokens") == expected


def test_m2m100s_own_tokenizer_and_languages_are_read(tmp_path):
    lines = train_sentencepiece(tmp_path / "own")
    pieces = [x.split("\t")[0] for x in (tmp_path / "own.vocab").read_text().splitlines()[3:]]
    names = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)]
    (tmp_path / "own.json").write_text(json.dumps({x: i for i, x in enumerate(names)}))
    tokenizer = transformers.M2M100Tokenizer(
        tmp_path / "own.json", str(tmp_path / "own.model"), "de"
    )
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.M2M100Config(vocab_size=300, d_model=32, init_std=0.3, **sizes)
    model = transformers.M2M100ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    llm = flambeau.llm.compile(tmp_path)
    assert list(map(llm.encode, lines)) == list(map(tokenizer.encode, lines))
    tokenizer.src_lang, french = "ru", tokenizer.get_lang_id("fr")
    reply = llm.generate("the tokens", 9, source_language="ru", target_language="fr", logprobs=0)
    assert [reply.tokens] == theirs(
        model, tokenizer.encode("the tokens"), 9, forced_bos_token_id=french
    )


def test_a_checkpoint_recommends_its_sampling_and_is_refused_for_an_unknown_rule(tiny, tmp_path):
    folder, config = (
        shutil.copytree(tiny.folder, tmp_path / "m"),
        copy.copy(tiny.model.generation_config),
    )
    config.update(do_sample=True, temperature=0.6, top_k=20)
    config.save_pretrained(folder)
    llm = flambeau.llm.compile(folder)
    assert llm.engine.sampling == {"temperature": 0.6, "top_k": 20}
    assert llm.generate([5, 6], 9) == tiny.llm.generate([5, 6], 9)
    (folder / "generation_config.json").write_text(json.dumps({"guidance_scale": 3}))
    with pytest.raises(flambeau.UnsupportedError, match="sets guidance_scale"):
        flambeau.llm.compile(folder)
