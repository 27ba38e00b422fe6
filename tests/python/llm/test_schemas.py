"""Replies that are held to a JSON schema."""

import json

import flambeau
import pytest
from support.language import END, byte_tokenizer, save_tiny


def generate(llm, schema, **options):
    return json.loads(llm.generate("a", 400, json_schema=schema, **options))


@pytest.mark.parametrize(
    ("schema", "holds"),
    [
        (
            {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True},
            lambda x: x in ([], [1]),
        ),
        ({"type": "string", "format": "path", "maxLength": 3}, lambda x: len(x) <= 3),
        ({"enum": ["ab"], "pattern": "^(?!b)"}, lambda x: x == "ab"),
        (
            {"oneOf": [{"type": "string", "const": "a"}, {"type": "string", "maxLength": 0}]},
            lambda x: x in ("a", ""),
        ),
        ({"enum": [7], "minimum": -(2**63), "maximum": 2**63 - 1}, lambda x: x == 7),
    ],
)
def test_keywords_that_the_grammar_lacks_are_taken(tiny, schema, holds):
    assert holds(generate(tiny.llm, schema))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (
            {
                "type": "array",
                "items": {"const": 1},
                "minItems": 2,
                "maxItems": 2,
                "uniqueItems": True,
            },
            "uniqueItems",
        ),
        ({"enum": ["b"], "pattern": "^(?!b)"}, "pattern"),
        ({"const": 2**60 + 1}, "const"),
    ],
)
def test_a_reply_that_would_break_its_schema_is_an_error(tiny, schema, keyword):
    with pytest.raises(flambeau.InputError, match=keyword):
        generate(tiny.llm, schema)


def test_an_exclusive_bound_is_never_the_reply(tiny):
    (zero,) = tiny.llm.encode("0")
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    with pytest.raises(flambeau.InputError, match="exclusiveMinimum"):
        generate(tiny.llm, schema, logit_bias={zero: 50, END: 100})


def test_a_schema_past_a_limit_is_refused(tiny):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(5000)}
    with pytest.raises(flambeau.InputError, match="nested too deeply"):
        generate(tiny.llm, {"$defs": {**links, "d5000": {}}, "$ref": "#/$defs/d0"})
    with pytest.raises(flambeau.InputError, match="may have 524288 bytes"):
        generate(tiny.llm, {"required": [f"p{i}" for i in range(99_999)]})


def test_a_reply_ends_at_the_tokenizers_end_token_and_never_inside_a_string(tmp_path):
    tokenizer = byte_tokenizer()
    (hash_sign,) = tokenizer.encode("#")
    save_tiny(tmp_path, "llama", vocab_size=257, eos_token_id=hash_sign)
    tokenizer.save_pretrained(tmp_path)
    llm = flambeau.llm.compile(tmp_path)
    assert isinstance(
        generate(llm, {"type": "string", "maxLength": 8}, logit_bias={hash_sign: 50}), str
    )
    chat = [{"role": "user", "content": "hi"}]
    assert llm.generate(chat, logit_bias={END: 100}, logprobs=0).tokens == [END]
