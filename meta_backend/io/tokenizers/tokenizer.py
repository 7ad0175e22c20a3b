"""Turns prompts into ids, with the tokens and the chat template that a model puts around them."""

import datetime
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenizers import Tokenizer, normalizers

from meta_backend.errors import InputError, ModelFileError

Chat = bool | Mapping[str, Any]


@dataclass
class TextTokenizer:
    backend: Tokenizer
    prefix: list[int] = field(default_factory=list)
    suffix: list[int] = field(default_factory=list)
    special: dict[str, str] = field(default_factory=dict)
    """The text of each special token by its role, such as "pad_token"."""
    chat_template: str | None = None
    keeps_end: bool = False
    """A prompt that is too long loses its start instead of its end."""

    def special_id(self, name: str) -> int | None:
        return self.backend.token_to_id(self.special[name]) if name in self.special else None

    def lower_casing(self) -> "TextTokenizer":
        """A copy that puts text in lower case first. Special tokens keep theirs."""
        backend = Tokenizer.from_str(self.backend.to_str())
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return replace(self, backend=backend)

    def encode(self, prompt: str, label: str, limit: int | None, chat: Chat = False) -> tuple[list[int], int]:
        """At most `limit` ids, still with those around the text, and how many there were before the cut."""
        if not isinstance(prompt, str):
            raise InputError(f"{label} is {type(prompt).__name__}, not str; ids go in input_ids=")
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{label} is not valid Unicode at character {error.start}") from None
        text, prefix, suffix = (
            (prompt, self.prefix, self.suffix) if chat is False else (self._chat(prompt, chat), [], [])
        )
        # One at a time: a batch would start a thread pool on the cores that the devices are using.
        ids = self.backend.encode(text, add_special_tokens=False).ids
        length = len(prefix) + len(ids) + len(suffix)
        if self.keeps_end and limit:
            ids = ids[max(length - limit, 0) :]
        return (prefix + ids)[: limit and limit - len(suffix)] + suffix, length

    def _chat(self, prompt: str, chat: Chat) -> str:
        if not isinstance(chat, bool | Mapping):
            raise InputError(f'chat is {chat!r}; give True, or a dict such as {{"enable_thinking": False}}')
        if not self.chat_template:
            raise InputError("this tokenizer has no chat template; leave chat out, or give a tokenizer= that has one")
        options = dict(chat) if isinstance(chat, Mapping) else {}
        turns = {"system": options.pop("system", None), "user": prompt}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
        try:
            return self._template.render(self.special | {"messages": messages, "add_generation_prompt": True} | options)
        except Exception as error:  # a template is a program
            raise ModelFileError(f"the chat template failed ({error}); format the prompts yourself") from None

    @functools.cached_property
    def _template(self) -> Any:
        import jinja2.sandbox

        def refuse(message: str) -> None:
            raise jinja2.TemplateError(message)

        options = {"trim_blocks": True, "lstrip_blocks": True, "extensions": ["jinja2.ext.loopcontrols"]}
        helpers = {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
        return jinja2.sandbox.ImmutableSandboxedEnvironment(**options).from_string(self.chat_template or "", helpers)
