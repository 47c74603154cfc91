"""Chat templates, with what transformers offers them. A template is a bundle's data, so it runs in a sandbox."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from pipeline.errors import InputError, summary


def chat_prompt(template: str, content: str | Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]) -> str:
    """The prompt of a chat in which the user has said `content`, and the model is to reply."""
    messages = [{"role": "user", "content": content}]
    try:
        return _compiled(template).render(
            messages=messages, tools=None, documents=None, add_generation_prompt=True, **special_tokens
        )
    except Exception as error:  # A template can make any of Python's operators fail.
        raise unusable_template(summary(error)) from error


def unusable_template(reason: str) -> InputError:
    return InputError(
        f"the model has no default chat template that takes one message of a user: {reason}",
        "Call apply_chat_template of bundle.processor() from Python.",
    )


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  Jinja2 declares it so.

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _fail
    environment.globals["strftime_now"] = _now
    return environment.from_string(template)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja2's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(layout: str) -> str:
    return datetime.datetime.now().strftime(layout)
