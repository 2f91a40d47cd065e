"""The requests and errors of OpenAI's specification, our limits on them, and the library's options that they mean."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from gpt2_jax.engine.request import is_ids

MOST_PROMPTS = 256
MOST_CHOICES = 1024  # prompts times n

# These do not change the result.
_IGNORED = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "parallel_tool_calls"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "include_obfuscation"}
_IGNORED |= {"annotations", "parsed"}  # which a client leaves in a reply that it sends back
# Features that we lack, with the values that do not ask for them.
_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "tool_calls"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "modalities": (["text"],),
    "suffix": ("",),
}

# The engine pads each of these lists to the longest in the batch, so one request's would slow every other.
type _Few[T] = Annotated[list[T], Field(max_length=64)]
type _Stop = Annotated[str, Field(min_length=1, max_length=256)]
type _Id = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as invalid:
            # A value that fits no member of a union has an error for each. The longest path got furthest.
            error = max(invalid.errors(include_input=False), key=lambda one: len(one["loc"]))
        path = ".".join(str(part) for part in error["loc"] if "[" not in str(part))[:200] or None
        if error["type"] == "extra_forbidden":
            raise ApiError(400, f"{path} is not supported: remove it", param=path, code="unsupported_parameter")
        cause = "Input should be a JSON object" if error["type"] == "model_type" else error["msg"]
        raise ApiError(400, f"{path or 'the body'}: {cause.removeprefix('Value error, ')}", param=path)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_has_no_effect(cls, given: Any) -> Any:
        """A null stands for the field's default."""
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in _IGNORED and value not in _LACKING.get(name, ())
        }


class _StreamOptions(Object):
    include_usage: bool = False


class _Schema(Object):
    name: str = ""
    description: str = ""
    strict: bool = True  # The output follows the schema either way.
    definition: dict[str, Any] = Field({}, alias="schema")


class _ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def schema_to_follow(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('response_format has a json_schema if, and only if, its type is "json_schema"')
        return self.json_schema.definition if self.json_schema else None if self.type == "text" else {"type": "object"}


class _SharedWithTheLibrary(Object):
    """The fields that are the library's options of the same names. It checks whatever has no range here."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)

    do_sample: bool | None = None
    top_k: int | None = None
    min_p: float | None = None
    min_new_tokens: int | None = None
    truncate: Literal["left"] | None = None
    repetition_penalty: float | None = None
    penalty_window: int | None = None
    penalize_prompt: bool | None = None
    no_repeat_ngram_size: int | None = None
    bad_words: _Few[_Stop] | None = None
    bad_words_ids: _Few[_Few[int]] | None = None
    suppress_tokens: list[int] | None = Field(None, max_length=2048)
    eos_token_id: _Few[int] | int | None = None
    stop_ids: _Few[_Few[int]] | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: list[str] | None = Field(None, fail_fast=True)
    num_beams: int | None = Field(None, ge=1, le=16)
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None


class Body(_SharedWithTheLibrary):
    """What the two endpoints have in common."""

    id_prefix: ClassVar[str]

    model: str
    n: int = Field(1, ge=1, le=128)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: _Few[_Stop] | _Stop | None = None
    logit_bias: dict[_Id, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=2048)
    response_format: _ResponseFormat | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options is for a stream: remove it, or set stream to true")
        if any(len(word.encode()) > 60 for word in self.bad_words or ()):
            raise ValueError("each of bad_words may have 60 bytes: shorten the longest")
        return self

    @property
    def choice_count(self) -> int:
        return self.n

    @property
    def ranked(self) -> int | None:
        """How many of the likeliest tokens to list beside each token's log-probability. None asks for neither."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """For `generate`, apart from the length."""
        options = {name: getattr(self, name) for name in _SharedWithTheLibrary.model_fields}
        if (self.num_beams or 1) == 1 and self.do_sample is not False:  # OpenAI's defaults, not the checkpoint's
            options |= {name: 1.0 for name in ("temperature", "top_p") if options[name] is None}
        if self.penalize_prompt is None and (self.presence_penalty or self.frequency_penalty):
            options["penalize_prompt"] = False
        if self.response_format and (schema := self.response_format.schema_to_follow()) is not None:
            if self.json_schema is not None:
                raise ValueError("got both response_format and json_schema: pass one of them")
            options["json_schema"] = schema
        return options | {
            "num_return_sequences": self.n,
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop_strings": self.stop,
            "logit_bias": {int(id): bias for id, bias in (self.logit_bias or {}).items()} or None,
            "top_logprobs": self.ranked or None,
        }


class CompletionBody(Body):
    id_prefix = "cmpl"

    prompt: Any = ""  # The engine checks ids far faster than a union would.
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None

    @pydantic.model_validator(mode="after")
    def _check_prompts(self) -> Self:
        if not isinstance(self.prompt, str | list) or self.prompt == []:
            raise ValueError("prompt must be a string, a list of ids, or a list of one or more of those")
        self.prompt = [self.prompt] if isinstance(self.prompt, str) or is_ids(self.prompt) else self.prompt
        if len(self.prompt) > MOST_PROMPTS or self.choice_count > MOST_CHOICES:
            raise ValueError(
                f"a request may have {MOST_PROMPTS} prompts, and {MOST_CHOICES:,} prompts times n: split this one"
            )
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported: ask for n completions with logprobs, and choose among them")
        return self

    @property
    def choice_count(self) -> int:
        return len(self.prompt) * self.n

    @property
    def ranked(self) -> int | None:
        return self.logprobs


class _TextPart(Object):
    type: Literal["text"]
    text: str


class _Message(Object):
    role: str
    content: Annotated[list[_TextPart], Field(fail_fast=True)] | str
    name: str | None = None


class ChatBody(Body):
    id_prefix = "chatcmpl"

    messages: list[_Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)  # its older name
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @pydantic.model_validator(mode="after")
    def _check_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_completion_tokens, self.max_tokens} - {None}) > 1:
            raise ValueError("max_completion_tokens and max_tokens differ: pass one of them")
        return self

    @property
    def ranked(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def plain_messages(self) -> list[Mapping[str, Any]]:
        """As a chat template takes them."""
        return [
            {
                "role": "system" if one.role == "developer" else one.role,
                "content": one.content if isinstance(one.content, str) else "".join(part.text for part in one.content),
                "name": one.name,
            }
            for one in self.messages
        ]
