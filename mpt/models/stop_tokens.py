"""Where a language model's `generate` must stop, to stop where its training text does."""

import contextlib
from typing import Any

from mpt.data.pretrained import Pretrained
from mpt.data.text.chat import ChatTemplate


def known_stop_ids(generation_config: Any) -> list[int]:
    ids = getattr(generation_config, "eos_token_id", None)
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def stop_ids(generation_config: Any, tokenizer: Any) -> list[int]:
    """The model's own stop tokens, the tokenizer's end of text, and those that end a chat's answers."""
    taught = [tokenizer.eos_token] if tokenizer.eos_token else []
    if tokenizer.chat_template is not None:
        taught += ChatTemplate(tokenizer).format.stop_tokens
    return list(dict.fromkeys(known_stop_ids(generation_config) + tokenizer.convert_tokens_to_ids(taught)))


def stop_text(tokenizer: Any) -> str | None:
    """The text that the chat template ends an answer with, if that is not a token of its own."""
    if tokenizer.chat_template is None:
        return None
    chat = ChatTemplate(tokenizer).format
    return None if chat.stop_tokens else chat.last_end.strip() or None


def new_stop_token(pretrained: Pretrained) -> str | None:
    """Return the token that the chat template ends an answer with, if the base does not stop at it."""
    from transformers import GenerationConfig

    tokenizer = pretrained.tokenizer
    known = [tokenizer.eos_token_id, *known_stop_ids(pretrained.config.get_text_config())]
    with contextlib.suppress(OSError, ValueError):
        known += known_stop_ids(
            GenerationConfig.from_pretrained(pretrained.files, revision=pretrained.revision, **pretrained.hub)
        )
    end = next(iter(ChatTemplate(tokenizer).format.stop_tokens), None)
    return None if end is None or tokenizer.convert_tokens_to_ids(end) in known else end
