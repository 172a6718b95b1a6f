"""Failures, in OpenAI's shape."""

import json
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nybble.errors import Error, InputError, ResourceError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        """ASCII, because a model's name or arguments may hold a lone surrogate, which UTF-8 cannot."""
        return json.dumps(content, separators=(",", ":")).encode()


def describe(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body that report `error`."""
    parameter = None
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case ValidationError():
            # Of a union's complaints, the deepest is about the branch that the client meant.
            problems = error.errors(include_url=False, include_context=False, include_input=False)
            problem = max(problems, key=lambda problem: len(problem["loc"]))
            parameter = ".".join(str(step) for step in problem["loc"] if "[" not in str(step)) or None
            reason = "this parameter is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
            status, message = 400, f"{parameter or 'the request body'}: {reason.removeprefix('Value error, ')}"
        case ClientDisconnect():
            status, message = 400, "the request body is incomplete"
        case InputError():
            status, message = 400, str(error)
        case Error():
            status, message = 503 if isinstance(error, ResourceError) else 500, str(error)
        case _:
            status, message = 500, f"internal error: {type(error).__name__}"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": parameter, "code": None}}


def error_response(error: BaseException) -> JsonResponse:
    status, body = describe(error)
    return JsonResponse(body, status, _HEADERS.get(status))
