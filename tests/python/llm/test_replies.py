"""Reasoning and tool calls are read from a reply, and a grammar holds it to its tools."""

import functools
import json
import random

import flambeau
import jsonschema
import numpy as np
import pytest
from flambeau.llm import Reply
from flambeau.llm._grammar import Grammars, task_for
from flambeau.llm._parsing.format import ReplyFormat
from flambeau.llm._parsing.tools import Tools
from support.parrot import TEMPLATES, text_for, tokenizer_for

WORD = {"type": "string", "maxLength": 4}
SCHEMA = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"anyOf": [WORD, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "near": {
            "type": "object",
            "properties": {"tags": {"type": "array", "items": WORD, "maxItems": 2}},
            "additionalProperties": False,
        },
    },
    "required": ["zip", "unit"],
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "weather_now"}},
]
HARD = {"zip": "750", "days": 3, "note": '  a\n"b" \\ é}\n', "near": {"tags": ["1", "</x>"]}}
CALLS = [("weather", HARD), ("weather_now", {})]
SINGLE = "bare", "channels"


@functools.cache
def format_of(kind, has_tokens=True):
    tokenizer = tokenizer_for(TEMPLATES[kind], has_tokens=has_tokens)
    text = text_for(tokenizer)
    return ReplyFormat(text, [tokenizer.eos_token_id]), text


def parsed(form, text, written, *, draw=None, finish="stop", is_reasoning=False, tools=TOOLS):
    """`written` is a text or ids. With `draw`, the parser gets it in random pieces."""
    ids = text.encode(written) if isinstance(written, str) else written
    reply, parser = Reply(), form.parser(Tools(tools, None, True), is_reasoning, False)
    stream, pending = text.detokeniser.stream(True), ""
    for token in ids:
        parser.note(piece := stream.add(token), token)
        pending += piece
        cut = draw.randrange(len(pending) + 1) if draw else 0
        parser.feed(pending[:cut], reply, None)
        pending = pending[cut:]
    parser.feed(pending + stream.rest(), reply, finish)
    return reply.reasoning, reply.text, [(x.name, x.arguments) for x in reply.tool_calls]


def turn(text, content, reasoning, calls):
    """As the template writes it, without its end."""
    listed = [{"id": "a" * 9, "function": {"name": name, "arguments": x}} for name, x in calls]
    message = {
        "role": "assistant",
        "content": content,
        "reasoning": reasoning,
        "tool_calls": listed,
    }
    rendered = text.render([message], {"add_generation_prompt": False})
    return rendered.removeprefix("<|bot|>").removesuffix("<|end|>")


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_turn_is_read_as_its_template_wrote_it_however_it_is_cut(kind, has_tokens):
    form, text = format_of(kind, has_tokens)
    calls, draw = CALLS[: 1 if kind in SINGLE else 2], random.Random(0)
    for content, reasoning, made in [
        ("Plain  text.\n", "", []),
        ("Four.", "Two\nand two.", []),
        ("", "So.", calls),
        ("" if kind in SINGLE else "Let me see.", "", calls),
    ]:
        written = turn(text, content, reasoning, made)
        written = written.removesuffix("<|wait|>") if has_tokens else written
        expected = (reasoning if reasoning in written else "", content, made)
        assert parsed(form, text, written) == expected
        assert all(parsed(form, text, written, draw=draw) == expected for _ in range(5))


@pytest.mark.parametrize(
    ("kind", "written", "expected"),
    [
        ("json", '<call>{"arguments":{"a":1},"name":"f"}</call>', ("", "", [("f", {"a": 1})])),
        ("json", '<call>{"name": "f", "arguments": "{\\"a\\": 1}"}', ("", "", [("f", {"a": 1})])),
        ("json", 'A <call>{"name": "f"}</call> B', ("", "A B", [("f", {})])),
        ("json", '<call>{"name": oops}</call>', ("", '<call>{"name": oops}</call>', [])),
        ("json", " Write <think> or </think>.", ("", " Write <think> or </think>.", [])),
        ("json", '<think><call>{"name": "f"}</call>', ('<call>{"name": "f"}</call>', "", [])),
        ("quoted", "<|use>call:f{a:{b c:1}}<use|>", ("", "", [("f", {"a": {"b c": 1}})])),
        ("bare", '{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
        (
            "bare",
            '<|python_tag|>{"name": "weather_now"}; {"name": "weather_now"}',
            ("", "", CALLS[1:] * 2),
        ),
        (
            "python",
            "<call>[f(a='it\\'s', b=[None, True])]</call>",
            ("", "", [("f", {"a": "it's", "b": [None, True]})]),
        ),
        (
            "tags",
            "<call><function=weather><parameter=zip>750</parameter><parameter=note>null</parameter></function></call>",
            ("", "", [("weather", {"zip": "750", "note": None})]),
        ),
        (
            "channels",
            "<|channel|>commentary<|text|>Wait.<|next|><|bot|>"
            "<|channel|>commentary to=functions.f <|constrain|>json<|text|>{}",
            ("", "Wait.", [("f", {})]),
        ),
    ],
)
def test_a_reply_that_strays_from_the_template(kind, written, expected):
    assert parsed(*format_of(kind), written) == expected
    assert parsed(*format_of(kind), written, draw=random.Random(0)) == expected


def test_a_mark_that_is_only_spelled_out_is_text():
    form, text = format_of("json")
    written = '<think>a</think><call>{"name": "f"}</call>'
    assert parsed(form, text, text.encode_as_typed(written)) == ("", written, [])
    inner = text.encode_as_typed('{"name": "f", "arguments": {"a": "</call>"}}')
    ids = text.encode("<call>") + inner + text.encode("</call>")
    assert parsed(form, text, ids) == ("", "", [("f", {"a": "</call>"})])


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_call_that_is_cut_short_is_whole_or_stays_text(kind):
    form, text = format_of(kind)
    ids = text.encode(turn(text, "", "", CALLS[:1]).removesuffix("<|wait|>"))
    for end in range(len(ids)):
        _, said, calls = parsed(form, text, ids[:end], finish="length")
        assert (said, calls) in [("", CALLS[:1]), (text.detokeniser.verbatim(ids[:end]), [])]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_fuzzed_replies_never_fail_and_do_not_depend_on_their_pieces(kind):
    form, text = format_of(kind)
    atoms, draw = form.marks.atoms(turn(text, "Hm.", "So.", CALLS[:1])), random.Random(1)
    for _ in range(150):
        changed = list(atoms)
        for _ in range(draw.randrange(1, 4)):
            at = draw.randrange(len(changed))
            changed[at : at + draw.randrange(3)] = [draw.choice([*atoms, "[" * 200, "1e999", "'"])]
        written = "".join(changed)
        assert parsed(form, text, written) == parsed(form, text, written, draw=draw)


STATED = {
    "start_anchor": "<|bot|>",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "content": {"close_pattern": r"\s*(?:<\|end\|>|$)"},
        "tool_calls": {
            "open_pattern": r"\s*@(?P<name>\w+)\{",
            "close": "};",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"(?P<key>\w+)=<(?P<value>.*?)>"},
            "repeats": True,
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
    },
}
SILENT = "{{ tools }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"


def test_a_response_template_is_followed():
    tokenizer = tokenizer_for(SILENT)
    text = text_for(tokenizer, STATED)
    form = ReplyFormat(text, [tokenizer.eos_token_id])
    written = "((So.)) Let me see. @weather{zip=<750> days=<3>};\n@weather_now{};"
    expected = "So.", "Let me see.", [("weather", {"zip": "750", "days": 3}), CALLS[1]]
    assert parsed(form, text, written, draw=random.Random(0)) == expected
    with pytest.raises(flambeau.InputError, match="read but not constrained"):
        form.require_calls(is_free=False)
    with pytest.raises(flambeau.InputError, match="cannot be read"):
        ReplyFormat(text_for(tokenizer), []).require_calls(is_free=True)
    with pytest.raises(flambeau.FormatError, match="response_template"):
        ReplyFormat(text_for(tokenizer, {"fields": {"content": {"close_pattern": "("}}}), [])


def grammar_for(kind, has_tokens, tools, schema=None):
    form, text = format_of(kind, has_tokens)
    ends = [text.tokenizer.token_to_id("<|end|>")]
    return Grammars(text, 0, ends).of(task_for(schema, tools, form)), ends[0]


def allowed(mask, last):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask(last), np.uint8), bitorder="little"))


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_schema(kind, has_tokens):
    (form, text), draw = format_of(kind, has_tokens), random.Random(0)
    grammar, end = grammar_for(kind, has_tokens, Tools(TOOLS, "required", True))
    # A random text would seldom spell the end of the reasoning, so the reply begins after it.
    start = text.encode(form.sections.before_reasoning + form.sections.after_reasoning)
    for _ in range(20):
        mask, ids = grammar.new_mask(start), []
        while end not in ids[-1:]:
            ids.append(int(draw.choice(allowed(mask, ids[-1] if ids else None))))
        _, said, calls = parsed(form, text, start + ids[:-1])
        assert (said, bool(calls)) == ("", True)
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMA if name == "weather" else {"const": {}})


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_strict_tools_leave_the_reasoning_and_the_answer_free(kind, has_tokens):
    text = format_of(kind, has_tokens)[1]
    grammar, end = grammar_for(kind, has_tokens, Tools(TOOLS, "auto", False))

    def takes(content, reasoning, calls):
        written = turn(text, content, reasoning, calls)
        ids = [*text.encode(written.removesuffix("<|wait|>") if has_tokens else written), end]
        mask = grammar.new_mask([])
        return all(x in allowed(mask, last) for last, x in zip([None, *ids], ids, strict=False))

    good = (
        "weather",
        {"unit": "C", "zip": "750"} if kind == "quoted" else {"zip": "750", "unit": "C"},
    )
    assert takes("Any {text}.", "Any {thought}.", [])
    assert takes("" if kind in SINGLE else "So.", "Hm.", [good])
    assert not takes("", "", [("weather", {"zip": "750"})])
    assert not takes("", "", [("other", {})])
    assert kind in SINGLE or not takes("", "", [good, good])


@pytest.mark.parametrize("kind", ["tags", "quoted", "python"])
def test_a_schema_may_refer_to_itself(kind):
    own = {"a": {"type": "string", "pattern": "1/2", "minLength": 4}}
    own["b"] = {"type": "array", "items": {"$ref": "#"}}
    node = {"type": "object", "properties": own, "required": ["a"]}
    tools = [{"name": "f", "parameters": {"$ref": "#/$defs/node", "$defs": {"node": node}}}]
    (form, text), (grammar, end) = (
        format_of(kind),
        grammar_for(kind, True, Tools(tools, "required", True)),
    )
    for inner, fits in ("1/23", True), (5, False):
        calls = [("f", {"a": "01/2", "b": [{"a": inner}]})]
        ids, mask = (
            [*text.encode(turn(text, "", "", calls).removesuffix("<|wait|>")), end],
            grammar.new_mask([]),
        )
        assert fits == all(
            x in allowed(mask, last) for last, x in zip([None, *ids], ids, strict=False)
        )
    assert parsed(form, text, turn(text, "", "", [("f", {"a": "12"})]), tools=tools)[2] == [
        ("f", {"a": "12"})
    ]


def test_a_small_schema_that_would_make_a_huge_grammar_is_refused():
    properties = {f"p{i}": {"$ref": "#/$defs/a"} for i in range(5000)}
    schema = {"properties": properties, "$defs": {"a": {"enum": list(map(str, range(20_000)))}}}
    with pytest.raises(flambeau.InputError, match="too large a grammar"):
        grammar_for("tags", True, Tools([{"name": "f", "parameters": schema}], "required", True))


def test_a_chat_is_made_plainer_for_a_template_that_needs_that():
    template = (
        "{{ '//' + tools[0].function.description }}{% set m = messages[0] %}"
        "{{ raise_exception('not both') if m.content and m.thinking else m.thinking }}"
    )
    message = {"role": "assistant", "content": "b", "reasoning": "a", "tool_calls": [{}]}
    assert text_for(tokenizer_for(template)).render([message], {"tools": TOOLS}) == "//a\nb"


def test_chat_gives_a_reply_in_parts(parrot):
    def ask(text, **options):
        return parrot.llm.chat([{"role": "user", "content": text}], **options)

    thought = ask("Think.", skip_special_tokens=True)
    assert (thought.reasoning, thought.text, thought.finish_reason) == ("Hmm.", "Four.", "stop")
    chat = [{"role": "user", "content": "Paris?"}]
    reply = parrot.llm.chat(chat, tools=TOOLS)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason) == ("Let me see.", "tool_calls")
    assert (call.name, call.arguments) == ("weather", {"city": "Paris"})
    assert "".join(x.text for x in parrot.llm.stream_chat(chat, tools=TOOLS)) == reply.text
    assert "<call>" in parrot.llm.generate(chat, tools=TOOLS)
    chat += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    assert parrot.llm.chat(chat, tools=TOOLS).text == "It is sunny."
    assert not ask("Paris?", tools=TOOLS, tool_choice="none").tool_calls

    forced = ask("Think.", tools=TOOLS, tool_choice={"name": "weather_now"})
    assert (forced.reasoning, [x.name for x in forced.tool_calls]) == ("Hmm.", ["weather_now"])
    held = ask("Think.", json_schema={"type": "boolean"})
    assert (held.reasoning, type(json.loads(held.text))) == ("Hmm.", bool)
    for options, message in [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"name": "other"}}, "one of the tools"),
        ({"tools": TOOLS * 2}, "a name of its own"),
    ]:
        with pytest.raises(flambeau.InputError, match=message):
            ask("Hello", **options)


def test_a_prompt_may_open_the_reasoning():
    form, text = format_of("tags")
    prompt = text.encode_chat([{"role": "user", "content": "Hi"}], {})
    assert form.opens_reasoning(prompt, continues=False)
    assert not form.opens_reasoning(prompt + text.encode("\n</think>\n\n"), continues=False)
    assert form.opens_reasoning(prompt + text.encode("So"), continues=True)
    assert parsed(form, text, "So.\n</think>\n\nFour.", is_reasoning=True) == ("So.", "Four.", [])
