"""Serves the model that its argument names, on loopback, and fetches the page."""

import subprocess
import sys
import urllib.request

command = ["flambeau", "serve", sys.argv[1], "--port=0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(x for x in server.stderr if x.startswith("Serving at ")).split()[-1]
        with urllib.request.urlopen(url.removesuffix("/v1"), timeout=60) as page:
            assert b"<textarea" in page.read()
    finally:
        server.terminate()
