"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nybble.errors import Error
from nybble.server.access import Access, AccessMiddleware
from nybble.server.answers import ChatAnswer, CompletionAnswer
from nybble.server.errors import JsonResponse, error_response
from nybble.server.plans import plan_chat, plan_completion
from nybble.server.protocol import ChatRequest, CompletionRequest
from nybble.server.service import Service


def create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, default_response_class=JsonResponse)
    app.add_middleware(AccessMiddleware, access=access)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"])
    llm = service.llm
    card = {"id": llm.name, "object": "model", "created": int(time.time()), "owned_by": "nybble"}
    card["max_model_len"] = llm.context

    async def chat(http: Request) -> Response:
        return await service.generate(http, ChatRequest, plan_chat, ChatAnswer)

    async def complete(http: Request) -> Response:
        return await service.generate(http, CompletionRequest, plan_completion, CompletionAnswer)

    # These read their own bodies, so they skip FastAPI's search for parameters.
    app.add_route("/v1/chat/completions", chat, ["POST"])
    app.add_route("/v1/completions", complete, ["POST"])

    @app.get("/v1/models", response_model=None)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}", response_model=None)
    async def model(name: str) -> dict[str, Any]:
        if name != llm.name:
            raise HTTPException(404, f"this server has only the model {llm.name!r}")
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def report(http: Request, error: Exception) -> Response:
        response = error_response(error)
        service.metrics.failures.labels(response.status_code).inc()
        return response

    # Only the last is unexpected: Starlette raises it again, and uvicorn logs it.
    for kind in (HTTPException, ValidationError, ClientDisconnect, Error, Exception):
        app.add_exception_handler(kind, report)
    return app
