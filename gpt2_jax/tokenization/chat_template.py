"""A chat's messages, and the Jinja template that turns them into a prompt, as transformers renders it."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

type Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant")
# Most templates write out any role that they are given, even a mistyped one. These count only if the template has them.
_OTHER_ROLES = r"""role['"\]\s]*(?:[=!]=\s*['"]\w+['"]|(?:not\s+)?in\s*[\[(][^\])]*)"""


def check_messages(messages: Sequence[Message], template: str = "") -> list[dict[str, Any]]:
    """Each must have a role that the template knows, and text as its content. Other keys are the template's affair."""
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of one or more, such as [{example}], got {messages!r:.60}")
    named = re.findall(r"""['"](\w+)['"]""", " ".join(re.findall(_OTHER_ROLES, template)))
    roles = list(dict.fromkeys([*_ROLES, *named]))
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise ValueError(f"message {index} must be a dict such as {example}, got {message!r:.60}")
        if (role := message.get("role")) not in roles:
            raise ValueError(f"message {index} has the unknown role {role!r:.60}: use one of {', '.join(roles)}")
        if not isinstance(content := message.get("content"), str):
            raise ValueError(f"the content of message {index} must be a string, got {content!r:.60}")
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def render(template: str, messages: Sequence[Message], add_generation_prompt: bool, tokens: Mapping[str, str]) -> str:
    """`tokens` are the special tokens by role, such as bos_token. The template may use them."""
    variables = {"messages": check_messages(messages, template), "add_generation_prompt": add_generation_prompt}
    try:
        return _compile(template).render({**tokens, **variables, "tools": None, "documents": None})
    except _RefusedError as error:
        raise ValueError(f"the model's chat template refuses these messages: {error}") from None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the model's chat template has an error on line {error.lineno}: {error.message}") from None
    except Exception as error:  # A template is a program, which can fail in any way.
        raise ValueError(f"the model's chat template failed on these messages: {error}") from None


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Applies `function` to each string in messages, at any depth: a tool call's arguments are a dict."""
    if isinstance(value, Mapping):
        return {map_strings(function, key): map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


class _RefusedError(Exception):
    """The template called raise_exception."""


class _GenerationBlocks(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for trainers, and changes nothing in it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise _RefusedError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    """A template comes with a downloaded model, so it runs in the sandbox."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, jinja2.ext.loopcontrols]
    )
    # Jinja's own tojson escapes characters for HTML, and sorts the keys.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return environment.from_string(template)
