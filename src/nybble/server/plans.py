"""Turns a request into prompts, sampling options and a way to read the replies."""

from dataclasses import dataclass, field
from typing import Any

from nybble.engine.options import Sampling
from nybble.errors import InputError
from nybble.llm import LLM
from nybble.server.calls import Tools, call_schema
from nybble.server.conventions import JSON_CALLS, PLAIN, Convention, find_convention
from nybble.server.protocol import ChatRequest, CompletionRequest, GenerationRequest

_SAMPLING_FIELDS = {
    "temperature", "top_p", "min_p", "seed", "ignore_eos",
    "repeat_penalty", "presence_penalty", "frequency_penalty", "logit_bias",
}  # fmt: skip


@dataclass(frozen=True)
class Plan:
    prompts: list[str | list[int]]
    sampling: Sampling
    convention: Convention = PLAIN
    tools: Tools = field(default_factory=dict)
    parallel_calls: bool = True


def plan_completion(llm: LLM, request: CompletionRequest) -> Plan:
    return Plan(request.prompt, _sampling(request, request.max_tokens, request.response_format.to_schema()))


def plan_chat(llm: LLM, request: ChatRequest) -> Plan:
    tools, schema = request.callable_tools(), request.response_format.to_schema()
    source = (llm.template.tool_source if tools else llm.template.source) or ""
    prompt = llm.template.encode(
        [message.for_template() for message in request.messages],
        tools=[tool.model_dump() for tool in request.tools] if tools else None,
        context=llm.context,
        **_thinking(request, source) | request.chat_template_kwargs,
    )
    convention = find_convention(source, llm.tokenizer.decode(prompt[-32:], special=True), bool(tools))
    if tools and convention.read_calls is None:
        raise InputError("this model's chat template does not take tools, or calls them in a way that is not supported")

    if request.is_constrained:
        # The schema holds from the first token, so the reply has no reasoning and no markers: a call is bare JSON.
        prompt += llm.tokenizer.encode(convention.skip_to_answer, special=True)
        convention = JSON_CALLS if tools else PLAIN
        if tools:
            schema = call_schema(tools, otherwise=None if request.forces_call else schema)
    sampling = _sampling(request, request.max_completion_tokens or request.max_tokens, schema)
    return Plan([prompt], sampling, convention, tools, request.parallel_tool_calls)


def _sampling(request: GenerationRequest, max_tokens: int | None, schema: dict[str, Any] | None) -> Sampling:
    shared = request.model_dump(include=_SAMPLING_FIELDS)
    top_k, logprobs = max(request.top_k, 0), request.logprobs_wanted
    return Sampling(**shared, max_tokens=max_tokens, top_k=top_k, logprobs=logprobs, json_schema=schema)


def _thinking(request: ChatRequest, source: str) -> dict[str, Any]:
    """The template's variables for `reasoning_effort`."""
    effort = request.reasoning_effort
    if effort is None:
        return {"enable_thinking": False} if request.is_constrained else {}
    if effort != "none" and "reasoning_effort" not in source and "enable_thinking" not in source:
        raise InputError("reasoning_effort is not supported by this model's chat template")
    return {"enable_thinking": effort != "none" and not request.is_constrained, "reasoning_effort": effort}
