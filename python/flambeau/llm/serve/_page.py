"""The page at /, on which a person can try a model."""

from __future__ import annotations

import base64
import hashlib
import re
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_PAGE = Path(__file__).with_name("page.html").read_text(encoding="utf-8")


def _only_own(tag: str) -> str:
    (text,) = re.findall(f"<{tag}>(.*)</{tag}>", _PAGE, re.DOTALL)
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# The browser then runs no other script, and talks to nothing but this server.
_POLICY = (
    f"default-src 'none'; {_only_own('script')}; {_only_own('style')}; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


async def page(_: Request) -> Response:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY})
