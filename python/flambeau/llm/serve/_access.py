"""Who may use the server: holders of its key, and no web page that the operator has not named."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from flambeau.llm.serve._errors import ApiError
from flambeau.llm.serve._settings import Settings

_PRIVATE_DOMAINS = ".localhost", ".local", ".internal"  # No one can register a name in these.


def bearer_token(headers: Headers) -> str:
    """Anthropic's clients send theirs in a header of its own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")


class Access:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, api_key: str | None, settings: Settings) -> None:
        self._app, self._key = app, api_key
        self._origins = [origin.lower().rstrip("/") for origin in settings.allow_origin]
        self._hosts = {name.lower() for name in (socket.gethostname(), *settings.allow_host)}
        self._with_cors = CORSMiddleware(self._authorise, self._origins, ["GET", "POST"], ["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        app: ASGIApp = self._with_cors
        if self._key is None and not self._is_own(host):
            message = f"this server has no key, and {host!r:.80} is not in --allow-host"
            app = ApiError(403, message, "foreign_host").response(scope["path"])
        elif origin and not self._allows(origin, host):
            message = f"the web page {origin!r:.80} is not in --allow-origin"
            app = ApiError(403, message, "foreign_origin").response(scope["path"])
        await app(scope, receive, send)

    def _allows(self, origin: str, host: str) -> bool:
        """The server's own page is always allowed."""
        is_own = origin in (f"http://{host}", f"https://{host}")
        return is_own or not {origin, "*"}.isdisjoint(self._origins)

    async def _authorise(self, scope: Scope, receive: Receive, send: Send) -> None:
        given, app = bearer_token(Headers(scope=scope)).encode("latin-1"), self._app
        is_open = scope["path"].removeprefix(scope.get("root_path", "")) in ("/", "/health")
        if self._key and not is_open and not secrets.compare_digest(given, self._key.encode()):
            app = ApiError(401, "the API key is missing or wrong", "invalid_api_key").response(
                scope["path"]
            )
        await app(scope, receive, send)

    def _is_own(self, host: str) -> bool:
        """Guards against DNS rebinding, in which a page points its own name at this machine.

        A page cannot own an IP address or a name with no dot, so those are accepted.
        """
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if "." in name and not name.endswith(_PRIVATE_DOMAINS) and name not in self._hosts:
                ipaddress.ip_address(name)
        except ValueError:
            return "*" in self._hosts
        return True
