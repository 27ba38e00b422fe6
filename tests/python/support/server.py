"""Starts the server on loopback, and talks to it."""

import contextlib
import json
import os
import subprocess
import time
import urllib.request
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
from prometheus_client.parser import text_string_to_metric_families

from support.language import END

KEY = "a key"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
CHAT = [{"role": "user", "content": "hi"}]
ENDLESS = {"prompt": "x", "max_tokens": 7000, "logit_bias": {END: -100}}


@contextlib.contextmanager
def serving(file, *flags, key=KEY):
    command = ["flambeau", "serve", file, "--port=0", "--threads=1", *flags]
    environment = {**os.environ, "FLAMBEAU_API_KEY": key} if key else None
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = []
            for line in process.stderr:  # Libraries may print warnings while it compiles.
                said.append(line)
                if line.startswith("Serving at "):
                    break
            url = said[-1].removeprefix("Serving at ").strip()
            assert url.startswith("http://127.0.0.1:"), "".join(said)
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60) as client:
                yield SimpleNamespace(process=process, client=client, port=client.base_url.port)
            process.terminate()
            assert process.wait(60) == 0
            assert not process.stderr.read() or "--drain-seconds" in flags
        finally:
            process.kill()


def post(server, body, route="chat/completions", headers=None):
    """Gives the connection, whose response is still to be read."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "POST",
        route if route[0] == "/" else f"/v1/{route}",
        data,
        {**AUTHORISED, **(headers or {})},
    )
    return contextlib.closing(connection)


def answer(server, *request):
    with post(server, *request) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def metrics(server):
    request = urllib.request.Request(f"http://127.0.0.1:{server.port}/metrics", None, AUTHORISED)
    with urllib.request.urlopen(request) as response:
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
