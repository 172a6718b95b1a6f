"""The requests of OpenAI's API. A parameter that is not listed here is refused."""

import json
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

_MOST_KEYS = 100  # each unknown one would cost an error report

Schema = dict[str, Any]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)  # so defaults need no copying

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MOST_KEYS:
            raise ValueError(f"{len(data)} keys are too many")
        return {key: value for key, value in data.items() if value is not None}


class NamedSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: Schema = Field(alias="schema")
    strict: bool = True  # it is enforced either way


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the key 'json_schema' go together")
        return self

    def to_schema(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class GenerationRequest(_Strict):
    model: str = ""
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    stop: list[StopString] = Field([], max_length=64)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, float] = {}

    # Beyond OpenAI's, as llama.cpp's server spells them.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repeat_penalty: float = Field(1.0, gt=0)
    ignore_eos: bool = False

    # These do not change the answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_numbers(cls, biases: Any) -> Any:
        """Fails on the first bad entry, where pydantic would report each of thousands."""
        if not isinstance(biases, dict):
            return biases
        if not all(isinstance(bias, int | float) and abs(bias) <= 100 for bias in biases.values()):
            raise ValueError("each bias must be a number from -100 to 100")
        return {int(token): bias for token, bias in biases.items()}

    @property
    def sequences(self) -> int:
        return self.n

    @property
    def is_constrained(self) -> bool:
        """Whether a schema holds the reply."""
        return self.response_format.type != "text"

    @property
    @abstractmethod
    def logprobs_wanted(self) -> int | None:
        """How many alternatives to report with each token's log-probability; None reports nothing."""


class CompletionRequest(GenerationRequest):
    prompt: list[str | Annotated[list[StrictInt], Field(fail_fast=True)]] = Field(min_length=1, fail_fast=True)
    max_tokens: int = Field(16, ge=1)
    logprobs: TopLogprobs | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if is_batch else [prompt]

    @property
    def sequences(self) -> int:
        return self.n * len(self.prompt)

    @property
    def logprobs_wanted(self) -> int | None:
        return self.logprobs


class Function(_Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class CalledFunction(BaseModel):
    name: str
    arguments: Schema

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: Any) -> Any:
        """The protocol carries a string, and templates expect a dictionary."""
        try:
            return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except RecursionError:
            raise ValueError("nested too deeply") from None


class EarlierCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Strict):
    # Clients send earlier replies back with fields of their own.
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[EarlierCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude=set() if self.tool_calls else {"tool_calls"})
        if self.role == "assistant":
            message.setdefault("content", "")
        return message | {"role": "system"} if self.role == "developer" else message


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Tool] = Field([], max_length=1024)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)

    @model_validator(mode="after")
    def _is_consistent(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        if self.forces_call and not self.callable_tools():
            raise ValueError("tool_choice asks for a function that is not among the tools")
        if self.tool_choice == "auto" and any(tool.function.strict for tool in self.tools):
            raise ValueError("strict functions are supported only when tool_choice is 'required' or names one")
        if taken := self.chat_template_kwargs.keys() & {"self", "messages", "tools", "context"}:
            raise ValueError(f"chat_template_kwargs cannot set {min(taken)!r}")
        return self

    @property
    def logprobs_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def is_constrained(self) -> bool:
        return self.forces_call or super().is_constrained

    def callable_tools(self) -> dict[str, Schema]:
        tools = {tool.function.name: tool.function.parameters for tool in self.tools if self.tool_choice != "none"}
        if isinstance(self.tool_choice, Tool):
            return {name: schema for name, schema in tools.items() if name == self.tool_choice.function.name}
        return tools
