"""Conversations, and the options that say how a chat template writes them out."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from ..errors import InputError

type Conversation = Sequence[Mapping[str, Any]]

TEMPLATE_OPTIONS = "tools", "chat_template_kwargs", "continue_final_message"
# `apply_chat_template` would take these for itself, and return something other than a prompt's tokens.
_RESERVED = "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs", "processor_kwargs", "conversation"


def template_arguments(
    tools: Any = None, chat_template_kwargs: Any = None, continue_final_message: Any = False
) -> dict[str, Any]:
    """The keyword arguments of `apply_chat_template` for these options."""
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"tools must be a list of functions or of their JSON schemas, not {type(tools).__name__}.")
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise InputError(f"chat_template_kwargs must be a dict, not {type(chat_template_kwargs).__name__}.")
    if not isinstance(continue_final_message, bool | str):
        raise InputError(f"continue_final_message is {continue_final_message!r}, but it must be True or False.")
    given = {"tools": [*(tools or ())], "continue_final_message": continue_final_message}
    arguments = {name: value for name, value in given.items() if value}
    for name, value in (chat_template_kwargs or {}).items():
        if not isinstance(name, str) or name in (*_RESERVED, *arguments) or name.startswith("return_"):
            raise InputError(f"chat_template_kwargs may not have {name!r}.")
        arguments[name] = value
    return {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments


def check_conversation(messages: Any) -> None:
    listed = isinstance(messages, list | tuple) and messages
    if not listed or not all(
        isinstance(m, Mapping) and "role" in m and {"content", "tool_calls"} & m.keys() for m in messages
    ):
        raise InputError('A conversation must be a list of messages like {"role": "user", "content": "Hello"}.')


def as_text(name: str, tokenizer: Any, messages: Conversation, arguments: Mapping[str, Any]) -> str:
    """The conversation as the template of the model `name` writes it."""
    try:
        return str(tokenizer.apply_chat_template(list(messages), tokenize=False, **arguments))
    except Exception as error:  # from the template, or from reading a function's docstring
        raise InputError(f"The chat template of {name} refused the conversation: {error}") from error


def warn_of_ignored(name: str, own_template: str | Mapping[str, str], arguments: Mapping[str, Any]) -> None:
    """Warn of the arguments that the template never reads. A tokenizer may have several templates, by name."""
    templates = dict(own_template) if isinstance(own_template, Mapping) else {"default": own_template}
    chosen = arguments.get("chat_template")
    texts = [templates.get(chosen, chosen)] if chosen else templates.values()
    words = {word for text in texts for _, _, word in jinja2.Environment().lex(text)}
    own = {"add_generation_prompt", "continue_final_message", "chat_template"}
    if ignored := sorted(arguments.keys() - own - words):
        warnings.warn(f"The chat template of {name} makes no use of {', '.join(ignored)}.", stacklevel=4)
