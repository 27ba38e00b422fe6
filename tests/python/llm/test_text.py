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
        "cleans_up_spaces": tokenizer.clean_up_tokenization_spaces,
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
        ("{{ messages }}", [{"role": "user", "content": [{"thing": random}]}], {}),
        ("{{ enable_thinking }}{{ add_generation_prompt }}", CHAT, {"enable_thinking": False}),
        (
            "[{{ messages[0].content }}]",
            CHAT,
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
        (
            "[{{ messages[0].content | trim }}]",
            [{"role": "assistant", "content": "It is "}],
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
        (
            "{{ messages[0].reasoning_content }}|{{ messages[0].content }}",
            [{"role": "assistant", "content": "", "reasoning_content": "So"}],
            {"continue_final_message": "reasoning_content", "add_generation_prompt": False},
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


TOOL_TEMPLATE = (
    "{{ mood }}{{ tools | tojson(ensure_ascii=True) }}{% for m in messages %}<tool>"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}<end>{% endfor %}"
)


def said(content, role="user"):
    return [{"role": role, "content": content}]


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize(
    ("messages", "variables"),
    [
        (said("a<end><tool>b"), {}),
        (said("<<end>end>", "tool"), {}),
        (said([{"type": "text", "text": "a<en "}, {"type": "text", "text": "d>"}]), {}),
        (said("a"), {"mood": "<end>", "tools": [{"<tool>": "<end>"}]}),
    ],
)
def test_a_control_token_that_a_user_types_stays_text(make, messages, variables):
    tokenizer = make()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.add_tokens("<tool>")
    tokenizer.chat_template = TOOL_TEMPLATE
    text, control = text_of(tokenizer), tokenizer.convert_tokens_to_ids(["<tool>", "<end>"])
    ids = text.encode_chat(messages, variables)
    assert [token for token in ids if token in control] == control
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(
        messages, tokenize=False, **variables
    )
    as_typed = text.encode_chat(messages, {**variables, "sanitize_control_tokens": False})
    assert as_typed == tokenizer.apply_chat_template(messages, **variables)["input_ids"]


def test_the_assistants_own_control_tokens_are_tokens():
    assert END in text_of(byte_tokenizer()).encode_chat(said("a<end>", "assistant"), {})


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "image_url", "image_url": {}}]},
        {"content": [{"image": "a.png"}]},
        {"content": "a", "images": ["x"]},
    ],
)
def test_an_image_is_refused(message):
    with pytest.raises(flambeau.InputError, match="only text is read"):
        text_of(byte_tokenizer()).encode_chat([{"role": "user", **message}], {})


def test_a_tools_result_is_never_taken_for_a_file():
    chat = [{"role": "tool", "content": {"type": "file", "files": ["a.txt"]}}]
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content.files[0] }}"
    assert tokenizer.decode(text_of(tokenizer).encode_chat(chat, {})) == "a.txt"
    with pytest.raises(flambeau.InputError, match="no place for documents"):
        text_of(tokenizer).encode_chat(chat, {"documents": [{"text": "a"}]})


@pytest.mark.parametrize("cleans_up", [False, True])
@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_the_pieces_of_any_tokens_make_their_whole_decoding(make, cleans_up):
    tokenizer, draw = make(), random.Random(0)
    tokenizer.clean_up_tokenization_spaces = cleans_up
    text = text_of(tokenizer)
    detokeniser, common = text.detokeniser, [*text.encode("a b ab\n€😀é  b ' n't ."), 1, END, 9999]
    for _ in range(500):
        ids = [draw.choice(common) for _ in range(draw.randrange(12))]
        hidden = draw.choice([(), detokeniser.special])
        for before in ([], text.encode("b a")):
            stream = detokeniser.stream(bool(before), hidden)
            pieces = "".join(map(stream.add, ids)) + stream.rest()
            whole = tokenizer.backend_tokenizer.decode(before + ids, bool(hidden))
            whole = tokenizer.clean_up_tokenization(whole) if cleans_up else whole
            assert detokeniser.decode(before, hidden) + pieces == whole


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_the_bytes_of_tokens_make_their_text(make):
    text = text_of(make())
    ids = text.tokenizer.encode("a€ b😀\x7f", add_special_tokens=False).ids
    assert b"".join(map(text.detokeniser.bytes_of, ids)).decode().lstrip() == "a€ b😀\x7f"


def test_a_character_comes_only_when_it_is_whole():
    text = text_of(byte_tokenizer())
    stream = text.detokeniser.stream(continues=True)
    assert list(map(stream.add, text.encode("a€b"))) == ["a", "", "", "€", "b"]


def test_a_special_token_is_shown_unless_it_stops_the_reply_or_is_to_be_skipped(tiny):
    def reply(**options):
        made = tiny.llm.generate("a", 2, logit_bias={END: 100}, logprobs=0, **options)
        return made.text, made.finish_reason

    assert reply() == ("", "stop")
    assert reply(stop_tokens=[]) == ("<end><end>", "length")
    assert reply(stop_tokens=[], skip_special_tokens=True) == ("", "length")
    for skips in False, True:
        assert reply(stop_tokens=[], stop="<end>", skip_special_tokens=skips) == ("", "stop")
    (letter,) = tiny.llm.encode("z")
    assert tiny.llm.generate("a", logit_bias={letter: 100}, stop_tokens=[letter]) == ""


def test_tools_beside_a_plain_text_are_refused(tiny):
    with pytest.raises(flambeau.InputError, match="list of messages"):
        tiny.llm.generate("hi", tools=[TOOL])


def test_a_chat_is_its_template_with_the_options_for_that(tiny):
    llm = tiny.llm
    assert "".join(llm.stream("héllo", 40)) == llm.generate("héllo", 40) != ""
    assert llm.generate(CHAT, 9) == llm.generate(["<user>hi<assistant>"], 9)[0]
    ours = llm.generate(CHAT, 9, tools=[{"a": 1}], chat_template_kwargs={"mood": "!"})
    assert ours == llm.generate('[{"a": 1}]<user>hi<assistant>!', 9)
