"""From a prompt or a conversation to tokens, by the model's chat template."""

import json
from datetime import datetime
from typing import Any, NoReturn

from checkpoint import Checkpoint, ModelError
from jinja2 import TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Generation(Extension):
    """`{% generation %}` marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _template(source: Checkpoint, settings: dict[str, Any]) -> Any:
    if (file := source.folder / "chat_template.jinja").exists():
        return file.read_text("utf-8-sig")
    found = settings.get("chat_template")
    found = found or source.json("chat_template.json", optional=True).get("chat_template")
    if isinstance(found, list):
        found = {e.get("name"): e.get("template") for e in found if isinstance(e, dict)}
    if isinstance(found, dict) and "default" not in found:
        raise ModelError(f"chat_template has {[*found]}, but none named default; pass --raw")
    return found["default"] if isinstance(found, dict) else found


class Chat:
    """With `raw`, or if the model has no template, a prompt is text to continue."""

    def __init__(self, source: Checkpoint, raw: bool = False) -> None:
        self.tokenizer = source.tokenizer()
        settings = source.json("special_tokens_map.json", optional=True)
        settings |= source.json("tokenizer_config.json", optional=True)
        self.special = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
        )
        jinja.filters["tojson"] = lambda x, **more: json.dumps(x, **{"ensure_ascii": False} | more)
        jinja.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            text = None if raw else _template(source, settings)
            self.template = None if text is None else jinja.from_string(text)
        except (TemplateError, TypeError, UnicodeError) as error:
            raise ModelError(f"the chat_template cannot be read: {error}") from None

    def encode(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """Raises ValueError for a conversation that the template does not take."""
        if self.template is None:
            if not isinstance(prompt, str):
                raise ValueError("messages need a chat template, and none is in use")
            return list(self.tokenizer.encode(prompt).ids)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        given = {"messages": messages, "tools": None, "documents": None}
        try:
            text = self.template.render(given | self.special, add_generation_prompt=True)
        except (TemplateError, TypeError, ArithmeticError, LookupError) as error:
            raise ValueError(f"the chat template failed: {error}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
