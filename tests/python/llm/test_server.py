"""The server, through OpenAI's own client, on loopback."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from types import SimpleNamespace
from typing import Literal

import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.language import END

KEY = "a key"
CHAT = [{"role": "user", "content": "hi"}]
ENDLESS = {"prompt": "x", "max_tokens": 7000, "logit_bias": {END: -100}}


@contextlib.contextmanager
def serving(file, *flags):
    command = [
        sys.executable,
        "-m",
        "flambeau.llm.serve",
        file,
        "--port",
        "0",
        "--threads",
        "1",
        *flags,
    ]
    environment = {**os.environ, "FLAMBEAU_API_KEY": KEY}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = process.stderr.readline().removeprefix("Serving at ").strip()
            assert url.startswith("http://127.0.0.1:"), url + process.stderr.read()
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60) as client:
                yield SimpleNamespace(process=process, client=client, port=client.base_url.port)
            process.terminate()
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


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


def post(server, body, route="chat/completions"):
    """Gives the connection, whose response is still to be read."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("POST", f"/v1/{route}", data, {"Authorization": f"Bearer {KEY}"})
    return contextlib.closing(connection)


def answer(server, *request):
    with post(server, *request) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def metrics(server):
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples]
    return {
        " ".join([x.name.removeprefix("flambeau_"), *x.labels.values()]): x.value for x in samples
    }


def metrics_when(server, holds):
    deadline = time.monotonic() + 60
    while not holds(now := metrics(server)):
        assert time.monotonic() < deadline, now
        time.sleep(0.005)
    return now


def is_idle(now):
    return (
        now["running"] + now["waiting"] == 0
        and now["free_pages"] + now["prefix_pages"] == now["pages"]
    )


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


def test_tools_and_parts_of_text_reach_the_template(server, tiny):
    tools = [{"type": "function", "function": {"name": "look"}}]
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    reply = server.client.chat.completions.create(
        model="tiny", messages=messages, tools=tools, temperature=0, max_tokens=9
    )
    assert reply.choices[0].message.content == tiny.llm.generate(CHAT, 9, tools=tools)
    assert reply.usage.prompt_tokens == len(tiny.llm.encode(CHAT, tools=tools)) > 50


def test_a_reply_is_held_to_a_schema(server):
    class Light(pydantic.BaseModel):
        colour: Literal["red", "green"]
        blinks: bool

    reply = server.client.chat.completions.parse(
        model="tiny", messages=CHAT, response_format=Light, n=3
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Light] * 3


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
            ({"chat_template_kwargs": {"prompt": 1, "self": 2, "tools": 3}}, 400, "tools"),
            ({"messages": [{"role": "user"}]}, 400, "needs content"),
            ({"messages": [{"role": "user", "content": "x" * 8000}]}, 400, "room for 0 tokens"),
            (
                {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
                400,
                "content.0.type",
            ),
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
    before = metrics_when(server, is_idle)
    with post(server, {**ENDLESS, "n": 8, "stream": stream}, "completions"):
        metrics_when(
            server, lambda now: now["running"] + now["waiting"] == 8 and now["running"] <= 4
        )
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model="tiny", prompt="x")
    after = metrics_when(server, is_idle)
    assert after["new_tokens_total"] - before["new_tokens_total"] < 8 * 7000
    assert after["requests_total 499"] == before.get("requests_total 499", 0) + 1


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
