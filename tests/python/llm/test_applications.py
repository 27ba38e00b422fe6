"""One server of four models, through the clients that applications use."""

import io
import json
import re
import runpy
import shutil
import wave
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support.encoders import TEXTS
from support.server import KEY, answer, metrics, post, serving

EXAMPLES = Path(__file__).parents[3] / "examples"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
ROUTES = """/v1/responses /v1/messages /v1/messages/count_tokens /v1/embeddings /v1/rerank /classify
    /tokenize /detokenize /v1/audio/transcriptions /v1/audio/translations"""


@pytest.fixture(scope="module")
def server(parrot, embedder, reranker, whisper):
    files = (x.file for x in (parrot, embedder, reranker, whisper))
    limits = "--max-body-bytes=300000", "--max-texts=9", "--max-audio-seconds=4"
    with serving(*files, *limits) as running:
        yield running


def user(text):
    return [{"role": "user", "content": text}]


def test_each_model_has_its_name_and_its_tasks(server):
    assert [x.tasks[0] for x in server.client.models.list()] == [
        "generate",
        "embed",
        "classify",
        "transcribe",
    ]
    assert server.client.models.retrieve("reranker").tasks == ["classify", "score"]
    assert answer(server, {"input": "a"}, "embeddings")[1]["model"].endswith("embedder.flam")
    status, reply = answer(server, {"model": "embedder", "messages": user("Hello")})
    assert (status, reply["error"]["message"]) == (400, "this model cannot generate; it can embed")


@pytest.mark.parametrize("route", ROUTES.split())
def test_every_route_has_the_key_the_limit_the_errors_and_the_metrics(server, route):
    before = metrics(server).get("requests_total 413", 0)
    assert answer(server, {}, route, {"Authorization": "Bearer wrong"})[0] == 401
    assert answer(server, {}, route, {"Origin": "https://other.example"})[0] == 403
    assert answer(server, b"x" * 300_001, route)[0] == 413
    status, reply = answer(server, {}, route)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert metrics(server)["requests_total 413"] == before + 1


def test_a_chat_has_reasoning_and_calls_whole_or_streamed(server, parrot):
    def both(messages, **options):
        request = {"model": "parrot", "messages": messages, **options}
        whole = server.client.chat.completions.create(**request)
        with server.client.chat.completions.stream(**request) as stream:
            return whole, stream.get_final_completion()

    for made in both(user("Think.")):
        message = made.choices[0].message
        assert (message.content, message.reasoning, message.reasoning_content) == (
            "Four.",
            "Hmm.",
            "Hmm.",
        )
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    for made in both(user("Paris?"), tools=tools, parallel_tool_calls=False):
        (choice,) = made.choices
        (call,) = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Paris"}')
    for made in both(user("Hello"), tools=tools, tool_choice="required", seed=0):
        assert json.loads(made.choices[0].message.tool_calls[0].function.arguments)["city"] in (
            "Paris",
            "Rome",
        )
    earlier = {"role": "assistant", "content": "Four.", "reasoning": "Hmm."}
    made, _ = both([earlier, *user("Hello")])
    assert made.usage.prompt_tokens == len(ids := parrot.llm.encode([earlier, *user("Hello")]))
    assert "Hmm." in answer(server, {"tokens": ids}, "/detokenize")[1]["prompt"]


def test_responses_whole_or_streamed(server):
    def both(given, **options):
        request = {"model": "parrot", "input": given, "instructions": "Be brief.", **options}
        whole = server.client.responses.create(**request)
        with server.client.responses.stream(**request) as stream:
            events = list(stream)
        assert [x.sequence_number for x in events] == list(range(len(events)))
        assert (
            "".join(x.delta for x in events if x.type == "response.output_text.delta")
            == whole.output_text
        )
        return whole, events[-1].response

    for made in both("Think."):
        assert (made.output[0].content[0].text, made.output_text) == ("Hmm.", "Four.")
        assert (made.status, made.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)
    tools = [{"type": "function", **FUNCTION}]
    for made in both("Paris?", tools=tools):
        call = made.output[-1]
        assert (call.type, call.name, call.arguments) == (
            "function_call",
            "weather",
            '{"city": "Paris"}',
        )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    history = [*user("Paris?"), *(x.model_dump() for x in made.output), result]
    assert both(history, tools=tools)[0].output_text == "It is sunny."
    assert [x.status for x in both("Hello", max_output_tokens=1)] == ["incomplete"] * 2
    wanted = {"format": {"type": "json_schema", "name": "x", "schema": {"const": 7}}}
    assert (
        server.client.responses.create(model="parrot", input="Hello", text=wanted).output_text
        == "7"
    )
    for unsupported in {"previous_response_id": "resp_1"}, {"tools": [{"type": "web_search"}]}:
        with pytest.raises(openai.BadRequestError):
            server.client.responses.create(model="parrot", input="Hello", **unsupported)


def test_anthropics_messages_whole_or_streamed(server):
    client = anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}", api_key=KEY, max_retries=0
    )

    def both(messages, **options):
        request = {"model": "parrot", "messages": messages, "max_tokens": 99, **options}
        with client.messages.stream(**request) as stream:
            return client.messages.create(**request), stream.get_final_message()

    for made in both(user("Think."), system="Be brief."):
        assert (made.content[0].thinking, made.content[1].text) == ("Hmm.", "Four.")
        assert (made.stop_reason, made.usage.output_tokens) == ("end_turn", 5)
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    for made in both(user("Paris?"), tools=tools):
        call = made.content[1]
        assert (made.stop_reason, call.name, call.input) == (
            "tool_use",
            "weather",
            {"city": "Paris"},
        )
    result = [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}]
    history = [*user("Paris?"), {"role": "assistant", "content": made.content}, *user(result)]
    made, _ = both(history, tools=tools)
    assert made.content[0].text == "It is sunny."
    counted = client.messages.count_tokens(model="parrot", messages=history, tools=tools)
    assert counted.input_tokens == made.usage.input_tokens + made.usage.cache_read_input_tokens
    for made in both(user("Hello"), stop_sequences=["there"]):
        assert (made.content[0].text, made.stop_sequence) == ("Hi ", "there")
    forced, _ = both(user("Hello"), tools=tools, tool_choice={"type": "tool", "name": "weather"})
    assert forced.content[-1].input["city"] in ("Paris", "Rome")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").messages.create(
            model="parrot", messages=history, max_tokens=1
        )
    assert refusal.value.body["type"] == "error"


def test_embeddings_scores_and_classes_are_the_librarys(server, embedder, reranker):
    def embed(texts, **options):
        made = server.client.embeddings.create(model="embedder", input=texts, **options)
        return np.float32([x.embedding for x in made.data])

    assert np.array_equal(embed(TEXTS[:3]), embedder.llm.embed(TEXTS[:3]))
    shorter = embedder.llm.embed(["a"], dimensions=4)
    assert np.array_equal(embed("a", encoding_format="float", dimensions=4), shorter)
    assert np.array_equal(embed(TEXTS, extra_body={"truncate": True}), embedder.llm.embed(TEXTS))
    for texts, message in (TEXTS, "403 tokens"), ([], "from 1 to 9"), (["a"] * 10, "not 10"):
        with pytest.raises(openai.BadRequestError, match=message):
            embed(texts)

    body = {"query": "a b", "documents": [*TEXTS[:3], {"text": "z"}], "top_n": 3}
    results, scores = (
        answer(server, body, "rerank")[1]["results"],
        reranker.llm.score("a b", [*TEXTS[:3], "z"]),
    )
    assert [(x["index"], x["relevance_score"]) for x in results] == [
        (i, scores[i]) for i in np.argsort(-scores)[:3]
    ]
    assert answer(server, body | {"query": "a " * 999}, "rerank")[0] == 400
    (made,) = answer(server, {"input": "a b"}, "/classify")[1]["data"]
    assert (made["label"], made["probs"]) == ("LABEL_0", reranker.llm.classify("a b").tolist())


def recording(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((2, 2, 8000, 0, "NONE", ""))
        sound.writeframes(
            np.random.default_rng(0).integers(-9999, 9999, 16_000 * seconds, np.int16)
        )
    return file.getvalue()


def test_speech_in_each_format(server, whisper):
    def heard(kind, data=None, route=server.client.audio.transcriptions, **options):
        file = "a.wav", data or recording(3)
        return route.create(model="whisper", file=file, response_format=kind, **options)

    text, segments = (
        whisper.llm.transcribe(recording(3), task="transcribe", timestamps=x) for x in (False, True)
    )
    assert heard("json").text == heard("text").strip() == text.strip() != ""
    verbose = heard("verbose_json", timestamp_granularities=["segment"])
    assert [(x.start, x.end, x.text) for x in verbose.segments] == segments
    assert (verbose.duration, verbose.language in ("english", "french")) == (3, True)
    for kind, head, point in ("srt", "1\n", ","), ("vtt", "WEBVTT\n\n", "."):
        cues = heard(kind)
        assert cues.startswith(f"{head}00:00:00{point}")
        assert len(re.findall(rf"^00:00:0\d{point}\d{{3}} --> ", cues, re.MULTILINE)) == len(
            segments
        )
    translated = heard("json", route=server.client.audio.translations).text
    assert translated == whisper.llm.transcribe(recording(3), task="translate").strip()
    for options, message in [
        ({"data": recording(5)}, "longer than 4 seconds"),
        ({"data": b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n"}, "not audio"),
        ({"temperature": 0.5}, "temperature"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities"),
        ({"language": "xx"}, "language 'xx'"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            heard("json", **options)
    with post(
        server,
        b"--x\r\nnonsense",
        "audio/transcriptions",
        {"Content-Type": "multipart/form-data; boundary=x"},
    ) as sent:
        assert sent.getresponse().status == 400


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs Debian's Chromium")
def test_the_page_chats_with_a_key_and_shows_text_as_text(server, tmp_path):
    address, requests = f"http://127.0.0.1:{server.port}/", []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", requests.append)

        def send(text):
            expect(page.locator("#send")).to_have_text("Send")
            page.get_by_label("Message").fill(text)
            page.get_by_label("Message").press("Enter")
            return page.locator(".assistant").last

        page.goto(address)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill(KEY)
        reply = send("Think.")
        expect(reply).to_contain_text(re.compile(r"Four\.5 tokens, [\d.]+ tokens/s"))
        expect(reply.get_by_text("Hmm.")).to_be_hidden()
        reply.get_by_text("Reasoning").click()
        expect(reply.get_by_text("Hmm.")).to_be_visible()
        expect(send("<b>Markup")).to_contain_text("<img src=x onerror=alert(1)>")
        expect(page.locator("main img, main b")).to_have_count(0)

        Image.new("RGB", (2000, 50), "red").save(tmp_path / "a.png")
        page.get_by_label("Images").set_input_files(tmp_path / "a.png")
        send("What is this?")
        expect(page.get_by_role("alert")).to_contain_text("only text is read")
        expect(page.get_by_label("Message")).to_have_value("What is this?")
        messages = requests[-1].post_data_json["messages"]
        assert [x["role"] for x in messages] == ["user", "assistant"] * 2 + ["user"]
        assert messages[-1]["content"][0]["image_url"]["url"].startswith("data:image/jpeg")
    assert all(x.url.startswith(address) for x in requests)


@pytest.mark.slow
def test_the_examples_run_against_one_server(capsys, tmp_path):
    encoders = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    with serving("ibm-granite/granite-4.0-350m", *encoders, key=None) as server:
        for name, expected in ("agent.py", "24 degrees"), ("retrieval.py", "Seine"):
            text = (EXAMPLES / name).read_text().replace(":8000", f":{server.port}")
            (tmp_path / name).write_text(text)
            runpy.run_path(str(tmp_path / name))
            assert expected in capsys.readouterr().out
