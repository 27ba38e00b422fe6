"""Failures, in the form that OpenAI's clients read."""

from __future__ import annotations

import json
import logging
from typing import Any

import pydantic
from starlette.exceptions import HTTPException
from starlette.responses import Response

from flambeau._errors import Error, InputError
from flambeau.llm._options import ContextError


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        if isinstance(error, cls):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, pydantic.ValidationError):
            # Of a union's alternatives, the one that went deepest was most likely meant.
            found = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            place = ".".join(str(x) for x in found["loc"] if "[" not in str(x) and x != "str")
            param = str(found["loc"][0]) if found["loc"] else None
            return cls(400, f"{place or 'the body':.200}: {found['msg']}", param=param)
        if isinstance(error, InputError):
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            return cls(400, str(error), code)
        logging.getLogger("flambeau.llm.serve").error("A request failed.", exc_info=error)
        return cls(
            500, str(error) if isinstance(error, Error) else "the server failed; see its log"
        )

    def response(self, path: str) -> Response:
        """`path` is the request's. Anthropic's errors have one more field than OpenAI's."""
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        body = {"type": "error", **self.body} if "/v1/messages" in path else self.body
        return json_response(body, self.status, headers.get(self.status))

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = (
            "server_error"
            if self.status >= 500
            else kinds.get(self.status, "invalid_request_error")
        )
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
