"""Templates and detokenising, against transformers."""

import dataclasses
import json
import random

import flambeau
import pytest
from flambeau.llm._text import Text
from support.language import END, byte_tokenizer, sentencepiece_tokenizer

CHAT = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "<é>", "parameters": {}}}


def text_of(tokenizer):
    templates = tokenizer.chat_template
    settings = {
        "templates": templates if isinstance(templates, dict) else {"default": templates},
        "variables": tokenizer.special_tokens_map,
    }
    return Text(tokenizer.backend_tokenizer.to_str().encode(), json.dumps(settings).encode())


@dataclasses.dataclass
class Message:
    role: str
    content: str


@pytest.mark.parametrize(
    ("template", "messages", "variables"),
    [
        (
            "{% generation %}{% set x = 1 %}{{ messages[0].content }}{% endgeneration %}{{ x }}",
            CHAT,
            {},
        ),
        ("{{ tools is none }}{{ documents is none }}{{ eos_token }}", CHAT, {}),
        (
            "{{ tools | tojson(indent=1) }}{{ documents[0].text }}",
            CHAT,
            {"tools": [TOOL], "documents": [{"text": "x"}]},
        ),
        ({"default": "plain", "tool_use": "{{ tools | length }}"}, CHAT, {"tools": [TOOL]}),
        ("{{ messages }}", [{"role": "assistant", "content": None, "tool_calls": None}], {}),
        ("{{ messages }}", [{"role": "assistant", "content": "a", "reasoning": "b"}], {}),
        ("{{ messages }}", [Message("user", "hi")], {}),
        ("{{ messages }}", [{"role": "user", "content": [{"image": random}]}], {}),
        ("{{ enable_thinking }}{{ add_generation_prompt }}", CHAT, {"enable_thinking": False}),
        (
            "[{{ messages[0].content }}]",
            CHAT,
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
        (
            "{% set n = namespace(a=1) %}{% set n.a = dict(b=2) %}{{ n.a }}{{dict.fromkeys('x')}}",
            CHAT,
            {},
        ),
        (
            "{{ messages[0].content }}<end>",
            [{"role": "user", "content": "a<end>"}],
            {"sanitize_control_tokens": True},
        ),
    ],
)
def test_a_template_sees_what_it_sees_in_transformers(template, messages, variables):
    tokenizer = byte_tokenizer(template)
    theirs = tokenizer.apply_chat_template(messages, **{"add_generation_prompt": True, **variables})
    assert text_of(tokenizer).encode_chat(messages, variables) == theirs["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ namespace(_n=1) }}", "cannot hold '_n'"),
        ("{% set n = namespace() %}{% set n._n = 1 %}", "cannot hold '_n'"),
        ("{{ dict.update(messages[0], role='x') }}", "no attribute 'update'"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages + 1 }}", "concatenate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails_or_oversteps_is_an_input_error(template, message):
    with pytest.raises(flambeau.InputError, match=message):
        text_of(byte_tokenizer(template)).encode_chat(CHAT, {})


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
def test_the_pieces_of_any_tokens_make_their_whole_decoding(tokenizer):
    text, draw = text_of(tokenizer()), random.Random(0)
    common = [*text.encode("a b ab\n€😀é  b"), 1, END, 9999]
    for _ in range(500):
        ids = [draw.choice(common) for _ in range(draw.randrange(12))]
        for before in ([], text.encode("b a")):
            stream = text.stream(continues=bool(before))
            pieces = "".join(map(stream.add, ids)) + stream.rest()
            assert text.decode(before) + pieces == text.decode(before + ids)


def test_a_character_comes_only_when_it_is_whole():
    text = text_of(byte_tokenizer())
    assert list(map(text.stream(True).add, text.encode("a€b"))) == ["a", "", "", "€", "b"]


def test_a_chat_is_its_template_with_the_options_for_that(tiny):
    llm = tiny.llm
    assert "".join(llm.stream("héllo", 40)) == llm.generate("héllo", 40) != ""
    assert llm.generate(CHAT, 9) == llm.generate(["<user>hi<assistant>"], 9)[0]
    ours = llm.generate(CHAT, 9, tools=[{"a": 1}], chat_template_kwargs={"mood": "!"})
    assert ours == llm.generate('[{"a": 1}]<user>hi<assistant>!', 9)
