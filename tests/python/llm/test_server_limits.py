"""No client of the server can stop it, hold it up, or learn what another has sent."""

import contextlib
import json
import resource
import select
import signal
import socket
import urllib.error
import urllib.request
from http.client import HTTPConnection

import openai
import pytest
from support.server import CHAT, ENDLESS, answer, is_idle, metrics_when, serving

PLAIN = {"prompt": "a", "max_tokens": 2}
PAGE = "https://page.example"


@pytest.fixture(scope="module")
def server(tiny):
    flags = "--silence-seconds", "1", "--stall-seconds", "1", "--allow-origin", PAGE
    with serving(tiny.file, *flags, "--allow-host", "llm.example", key=None) as running:
        yield running


def connected(server, body=None, unsent=0):
    """A socket that has sent a request, but for its last bytes."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    if body:
        data = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
        client.sendall(f"{head}\r\n\r\n{data[: len(data) - unsent]}".encode())
    return client


def is_closed(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example:8000"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": PAGE}, 200),
        *(({"Host": host}, 200) for host in ("llm.example", "localhost:1", "[::1]:80", "10.0.0.1")),
    ],
)
def test_only_the_web_pages_and_names_that_were_allowed_are_served(server, headers, status):
    assert answer(server, PLAIN, "completions", headers)[0] == status


def test_an_allowed_page_gets_an_answer_to_its_preflight(server):
    with contextlib.closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        headers = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
        connection.request("OPTIONS", "/v1/completions", None, headers)
        assert connection.getresponse().getheader("Access-Control-Allow-Origin") == PAGE


@pytest.mark.parametrize("field", ["user", "cache_salt", "prompt_cache_key", "Authorization"])
def test_a_prefix_is_reused_only_by_its_owner(server, field):
    def cached_tokens(who):
        body, headers = {**PLAIN, "prompt": f"{field}: the secret number is 7391."}, {}
        (headers if field == "Authorization" else body)[field] = f"Bearer {who}"
        usage = answer(server, body, "completions", headers)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(who) > 0 for who in ("one", "two", "one")] == [False, False, True]


def test_silent_connections_are_closed(server):
    with connected(server) as idle, connected(server, PLAIN, unsent=5) as unfinished:
        assert is_closed(idle)
        assert is_closed(unfinished)


def test_a_client_that_stops_reading_is_dropped(server):
    before = metrics_when(server, is_idle).get("requests_total 499", 0)
    with connected(server, {**ENDLESS, "n": 160, "logprobs": 20, "stream": True}):
        assert answer(server, PLAIN, "completions")[0] == 200
        metrics_when(server, lambda now: now.get("requests_total 499", 0) > before and is_idle(now))


def test_an_answer_that_would_fill_the_memory_is_refused(server):
    status, reply = answer(server, {**ENDLESS, "n": 32, "logprobs": 20}, "completions")
    assert (status, reply["error"]["param"]) == (400, "logprobs")


def test_a_body_of_many_wrong_items_or_deep_ones_gets_one_error(server):
    assert answer(server, {"prompt": [None] * 300_000}, "completions")[0] == 400
    assert answer(server, {"messages": CHAT, "chat_template_kwargs": {"x": [0] * 2**17}})[0] == 400
    call = {"function": {"name": "f", "arguments": "[" * 600 + "]" * 600}}
    status, reply = answer(server, {"messages": [{"role": "assistant", "tool_calls": [call]}]})
    assert (status, "nested" in reply["error"]["message"]) == (400, True)


def test_unfinished_large_bodies_make_room_for_a_new_one(tiny):
    large = {**PLAIN, "metadata": {"padding": "a" * 70_000}}
    with serving(tiny.file, key=None) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connected(server, large, unsent=1)) for _ in range(70)]
        assert answer(server, large, "completions")[0] == 200
        for client in clients:
            client.sendall(b"}")
        statuses = [client.recv(12)[-3:] for client in clients]
        assert set(statuses) == {b"200", b"429"}


def test_a_slow_schema_holds_up_no_other(server):
    def asking(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return {"prompt": "a", "max_tokens": 80, "response_format": wanted}

    slow = {"type": "string", "const": "a" * 40, "pattern": "^(?=a)(a+)+b$"}
    with connected(server, asking(slow)) as first, connected(server, asking(slow)) as second:
        for schema in {"type": "boolean"}, {"type": "null"}, {"enum": [1, 2]}:
            assert answer(server, asking(schema), "completions")[0] == 200
        assert len(select.select([first, second], [], [], 0)[0]) < 2


def test_the_quietest_connections_make_room_and_metrics_need_the_key(tiny):
    with serving(tiny.file, "--silence-seconds", "99") as server, contextlib.ExitStack() as stack:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics")
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        clients = [stack.enter_context(connected(server)) for _ in range(80)]
        assert answer(server, {"messages": CHAT, "max_tokens": 1})[0] == 200
        assert is_closed(clients[0])


def test_sigterm_ends_the_server_when_its_time_to_drain_is_up(tiny):
    with serving(tiny.file, "--drain-seconds", "0.2", "--max-batch", "1", key=None) as server:
        stream = server.client.completions.create(model="tiny", **ENDLESS, n=99, stream=True)
        with connected(server, PLAIN, unsent=5):
            next(stream)
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert server.process.wait(60) == 0
