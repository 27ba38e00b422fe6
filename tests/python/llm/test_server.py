"""The server, through OpenAI's own client, on loopback."""

import random
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from support.language import END
from support.server import CHAT, ENDLESS, answer, is_idle, metrics_when, post, serving
from support.vision import chat_about


@pytest.fixture(scope="module")
def server(tiny):
    limits = (
        "--max-batch",
        "4",
        "--max-queue",
        "4",
        "--max-body-bytes",
        "50000",
        "--cache-gb",
        "0.004",
    )
    with serving(tiny.file, *limits) as running:
        yield running


def test_a_chat_is_the_librarys_reply_whole_or_streamed(server, tiny):
    (model,) = server.client.models.list()
    assert server.client.models.retrieve("tiny").id == model.id == str(tiny.file)
    options = {"seed": 5, "n": 2, "top_p": 0.9, "frequency_penalty": 0.5}
    request = {"model": model.id, "messages": CHAT, "max_completion_tokens": 20, **options}
    expected = tiny.llm.generate(CHAT, 20, temperature=1, logprobs=2, **options)
    whole = server.client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    for choice, reply in zip(whole.choices, expected, strict=True):
        assert (choice.message.content, choice.finish_reason) == (reply.text, reply.finish_reason)
        assert [(x.logprob, x.top_logprobs[1].logprob) for x in choice.logprobs.content] == [
            (x.logprob, x.likeliest[1][1]) for x in reply.logprobs
        ]
    new = sum(len(reply.tokens) for reply in expected)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (19, 19 + new)

    *chunks, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for index, reply in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(each.delta.content or "" for each in own) == reply.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [
            reply.finish_reason
        ]
        assert own[0].delta.role == "assistant"
    assert (last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == (
        new,
        16,
    )


def test_completions_take_texts_and_ids_and_end_for_a_reason(server, tiny):
    def create(prompt, **options):
        return server.client.completions.create(
            model="tiny", prompt=prompt, temperature=0, **options
        )

    expected = tiny.llm.generate(["ab", "c"], 16)
    assert [choice.text for choice in create(["ab", "c"]).choices] == expected
    assert create(tiny.llm.encode("ab"), echo=True).choices[0].text == "ab" + expected[0]
    assert "".join(chunk.choices[0].text for chunk in create("c", stream=True)) == expected[1]
    (letter,) = tiny.llm.encode("z")
    for options, text, reason in (
        ({"logit_bias": {letter: 100}, "max_tokens": 3}, "zzz", "length"),
        ({"logit_bias": {letter: 100}, "stop": "zz"}, "", "stop"),
        ({"logit_bias": {END: 100}}, "", "stop"),
    ):
        (choice,) = create("ab", **options).choices
        assert (choice.text, choice.finish_reason) == (text, reason)
    logprobs = create("ab", logit_bias={letter: 100}, max_tokens=2, logprobs=1).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["z", "z"], [0, 1])


def test_parts_of_text_reach_the_template(server, tiny):
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    reply = server.client.chat.completions.create(
        model="tiny", messages=messages, temperature=0, max_tokens=9
    )
    assert reply.choices[0].message.content == tiny.llm.generate(CHAT, 9)


def test_a_prompt_is_echoed_with_its_logprobs(server, tiny):
    ids = tiny.llm.encode("abc")
    expected = tiny.llm.generate(ids, 1, logprobs=1, prompt_logprobs=True)
    scores = [None, *(x.logprob for x in expected.prompt_logprobs + expected.logprobs)]
    options = {"model": "tiny", "prompt": ids, "echo": True, "logprobs": 1, "temperature": 0}
    for count in 0, 1:
        (choice,) = server.client.completions.create(**options, max_tokens=count).choices
        assert (choice.text[:3], choice.logprobs.tokens[:3]) == ("abc", ["a", "b", "c"])
        assert choice.logprobs.token_logprobs == scores[: 3 + count]
        chunks = server.client.completions.create(**options, max_tokens=count, stream=True)
        assert [x.choices[0] for x in chunks] == [choice]


def test_text_becomes_tokens_and_back(server, tiny):
    tokens = answer(server, {"prompt": "é!"}, "/tokenize")[1]["tokens"]
    assert tokens == tiny.llm.encode("é!")
    assert answer(server, {"tokens": tokens}, "/detokenize")[1]["prompt"] == "é!"
    assert answer(server, {"messages": CHAT}, "/tokenize")[1]["tokens"] == tiny.llm.encode(CHAT)
    assert answer(server, {"tokens": [-1]}, "/detokenize")[0] == 400


def test_a_reply_is_held_to_a_schema(server):
    class Light(pydantic.BaseModel):
        colour: Literal["red", "green"]
        blinks: bool

    reply = server.client.chat.completions.parse(
        model="tiny", messages=CHAT, response_format=Light, n=3
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Light] * 3


def test_the_fields_of_other_servers_are_obeyed(server, tiny):
    def reply(**fields):
        body = {"messages": CHAT, "max_tokens": 9, "temperature": 0, "min_tokens": 0, "store": True}
        return answer(server, {**body, **fields})[1]["choices"][0]["message"]["content"]

    (letter,) = tiny.llm.encode("z")
    assert reply(logit_bias={letter: 100}, stop_token_ids=[letter]) == ""
    assert reply(logit_bias={END: 100}, ignore_eos=True, max_tokens=1) == "<end>"
    assert reply(logit_bias={END: 100}, ignore_eos=True, skip_special_tokens=True) == ""
    assert (
        reply(response_format={"type": "json_object", "schema": {"const": {"a": 1}}}) == '{"a": 1}'
    )
    assert reply(continue_final_message=True) == tiny.llm.generate("<user>hi", 9)
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    assert reply(messages=[refusal]) == tiny.llm.generate("<assistant>No.<assistant>", 9)


def test_logprobs_have_the_bytes_and_the_token_that_was_picked(server, tiny):
    options = {"max_tokens": 1, "logit_bias": {tiny.llm.encode("é")[0]: 100}}
    chat = server.client.chat.completions.create(
        model="tiny", messages=CHAT, logprobs=True, **options
    )
    assert chat.choices[0].logprobs.content[0].bytes == [0xC3]
    text = server.client.completions.create(model="tiny", prompt="a", logprobs=0, **options)
    assert list(text.choices[0].logprobs.top_logprobs[0]) == ["\ufffd"]


BAD = [
    (b"{", 400, "Invalid JSON"),
    (b"[" * 9999, 400, "Invalid JSON"),
    (b'{"messages": [{"role": "user", "content": "\xff"}]}', 400, "Invalid JSON"),
    (b"x" * 50001, 413, "50000 bytes"),
    ([b"x" * 30000] * 2, 413, "50000 bytes"),
    ({}, 400, "messages: Field required"),
    *(
        ({"messages": CHAT, **fields}, status, message)
        for fields, status, message in [
            ({"model": "other"}, 404, "no model 'other'"),
            ({"temperature": -1}, 400, "temperature"),
            ({"temperature": "hot"}, 400, "temperature"),
            ({"logit_bias": {"9999": 1}, "stream": True}, 400, "logit_bias"),
            ({"max_tokens": 10**30}, 400, "room for 7081 tokens"),
            ({"n": 9}, 400, "8 replies"),
            ({"tool_choice": "required"}, 400, "tool_choice"),
            ({"tools": [{"function": {"name": "f"}}]}, 400, "calls cannot be read"),
            ({"tools": [{"type": "web_search"}]}, 400, "must be a function"),
            ({"chat_template_kwargs": {"prompt": 1, "self": 2, "tools": 3}}, 400, "tools"),
            ({"functions": [{"name": "f"}]}, 400, "functions is not supported"),
            ({"min_tokens": 5}, 400, "min_tokens is not supported"),
            ({"reasoning_effort": "low"}, 400, "no place for reasoning_effort"),
            ({"chat_template_kwargs": {"sanitize_control_tokens": False}}, 400, "--allow-control"),
            (
                {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
                400,
                "json_schema.type is not",
            ),
            ({"messages": [{"role": "user", "content": "x" * 40000}]}, 400, "more than the 7100"),
            ({"messages": [{"role": "user"}]}, 400, "needs content"),
            ({"messages": [{"role": "user", "content": "x" * 8000}]}, 400, "room for 0 tokens"),
            (
                {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
                400,
                "'input_audio'",
            ),
            ({"messages": chat_about("data:image/png;base64,")}, 400, "only text is read"),
            (
                {
                    "response_format": {
                        "type": "json_schema",
                        "json_schema": {"schema": {"type": "x"}},
                    }
                },
                400,
                "schema",
            ),
        ]
    ),
]


def test_a_bad_request_gets_an_error_of_openais_form(server):
    for body, status, message in BAD:
        given, reply = answer(server, body)
        assert (given, set(reply["error"])) == (status, {"message", "type", "param", "code"})
        assert message in reply["error"]["message"]
    assert answer(server, {}, "nothing")[0] == 404
    assert answer(server, {"prompt": [[]]}, "completions")[0] == 400
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").completions.create(model="tiny", prompt="x")
    assert urllib.request.urlopen(f"http://127.0.0.1:{server.port}/health").status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_and_a_client_that_leaves_frees_its_pages(server, stream):
    before, body = metrics_when(server, is_idle), {**ENDLESS, "n": 8, "stream": stream}
    with post(server, body, "completions"):
        metrics_when(server, lambda now: now["running"] == 4)
        assert server.client.completions.create(model="tiny", prompt="x").usage.total_tokens > 1
        with post(server, body, "completions"):
            metrics_when(server, lambda now: now["running"] + now["waiting"] == 8)
            with pytest.raises(openai.RateLimitError):
                server.client.completions.create(model="tiny", prompt="x")
    after = metrics_when(server, is_idle)
    assert after["new_tokens_total"] - before["new_tokens_total"] < 8 * 7000
    assert after["requests_total 499"] == before.get("requests_total 499", 0) + 2


def test_many_requests_of_which_some_leave_or_are_malformed_lose_no_page(server, tiny):
    prompts = [f"{'shared ' * 9}{n}" for n in range(12)]
    expected = tiny.llm.generate(prompts, 16)

    def call(seed):
        draw = random.Random(seed)
        if seed % 10 == 0:
            body, status, _ = draw.choice(BAD)
            return answer(server, body)[0] == status
        if seed % 10 == 1:
            with post(server, {**ENDLESS, "stream": True}, "completions") as connection:
                return connection.getresponse().status == 200
        which = draw.randrange(len(prompts))
        _, reply = answer(server, {"prompt": prompts[which], "temperature": 0}, "completions")
        return reply["choices"][0]["text"] == expected[which]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(300)))
    assert metrics_when(server, is_idle)["reused_tokens_total"] > 200 * 48


def test_sigterm_lets_a_running_reply_finish(tiny):
    with serving(tiny.file) as server:
        stream = server.client.completions.create(
            model="tiny", **ENDLESS, stream=True, stream_options={"include_usage": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 7000
        assert server.process.wait(60) == 0


def test_a_port_that_is_taken_is_told_in_a_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [
            sys.executable,
            "-m",
            "flambeau.llm.serve",
            tiny.file,
            "--port",
            str(taken.getsockname()[1]),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "in use" in done.stderr
