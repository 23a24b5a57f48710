"""A vision-language model's own processor, which turns a text and its pictures into the model's input."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from mpt.data.pretrained import Pretrained, quietly
from mpt.data.records.kinds import BadRecord
from mpt.data.records.limits import MAX_PICTURED_CHARACTERS
from mpt.data.text.encoders import Encoded
from mpt.errors import InputError
from mpt.extras import require
from mpt.runs.units import plural

if TYPE_CHECKING:
    from PIL.Image import Image

EDGE_TOKENS = 3  # beside a picture, these may merge with the text that the processor puts around it


class Processor:
    """It shares the run's tokenizer and chat template. `own` is transformers' processor."""

    def __init__(self, pretrained: Pretrained, args: Mapping[str, Any]) -> None:
        self.own = own = _load(pretrained, args)
        tokenizer = pretrained.tokenizer
        # The template for pictures is the processor's, unless the run has chosen another.
        if tokenizer.chat_template in (None, own.tokenizer.chat_template):
            tokenizer.chat_template = own.chat_template or tokenizer.chat_template
        own.tokenizer, own.chat_template = tokenizer, tokenizer.chat_template
        self._token = str(own.image_token)  # stands for a picture in the template's text
        self._token_id = tokenizer.convert_tokens_to_ids(self._token)
        self._ids = [self._token_id, getattr(pretrained.config, "image_token_id", None) or self._token_id]

    def __call__(self, text: str, images: Sequence["Image"]) -> dict[str, Tensor]:
        """Return a batch of one sample, as the processor's `apply_chat_template` makes it."""
        start = self.own.tokenizer.bos_token
        try:
            with quietly():
                inputs = self.own(
                    text=[text],
                    images=[list(images)] if images else None,
                    add_special_tokens=not (start and text.startswith(start)),
                    return_tensors="pt",
                )
        except (ValueError, TypeError) as error:
            raise BadRecord(f"the model's processor refuses this record: {str(error).rstrip('.')}") from None
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    def check_places(self, text: str, pictures: int) -> None:
        """Raise unless the template's text is within the limit, and has an image token for each picture."""
        if len(text) > MAX_PICTURED_CHARACTERS:
            raise BadRecord(
                f"this conversation is too long: it has {len(text):,} characters, and the limit for a "
                f"vision-language model is {MAX_PICTURED_CHARACTERS:,}. Shorten it"
            )
        if (places := text.count(self._token)) != pictures:
            fix = (
                f'Give the pictures in "images", or take {self._token} out of the text'
                if places > pictures
                else "Set data.chat_template to one that writes image parts"
            )
            raise BadRecord(
                f"the record has {plural(pictures, 'picture')}, but as the chat template writes it, it has "
                f"{self._token} {plural(places, 'time')}. {fix}"
            )

    def is_picture(self, tokens: np.ndarray) -> np.ndarray:
        """Return which of these tokens stand for a picture, or for a part of one."""
        return np.isin(tokens, self._ids)

    def counted_in(self, tokens: np.ndarray, plain: Encoded) -> np.ndarray:
        """Return which of the processor's tokens count. `plain` is the same text, with a token a picture."""
        if plain.counted is None:
            return ~self.is_picture(tokens)
        counted, at = np.zeros(len(tokens), bool), 0
        bounds = [-1, *np.flatnonzero(plain.tokens == self._token_id), len(plain.tokens)]
        for before, end in itertools.pairwise(bounds):
            kept = plain.counted[before + 1 : end].copy()
            kept[EDGE_TOKENS:-EDGE_TOKENS] = True
            if not len(places := before + 1 + np.flatnonzero(kept)):
                continue
            stretch = slice(places[0], places[-1] + 1)
            start = _find(tokens, plain.tokens[stretch], at)
            at = start + len(plain.tokens[stretch])
            counted[start:at] = plain.counted[stretch]
        return counted


def first_tokens(inputs: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    """Return a batch with its pictures, and only the first tokens of its rows."""
    return {name: value[:, :count] if is_per_token(name) else value for name, value in inputs.items()}


def is_per_token(name: str) -> bool:
    return name in ("input_ids", "labels", "attention_mask", "cross_attention_mask") or "token_type" in name


def _find(tokens: np.ndarray, wanted: np.ndarray, start: int) -> int:
    for at in start + np.flatnonzero(tokens[start:] == wanted[0]):
        if np.array_equal(tokens[at : at + len(wanted)], wanted):
            return int(at)
    raise BadRecord(
        "the model's processor rewrites the text between the pictures, so the answers cannot be found in "
        "it. Set data.train_on: all"
    )


def _load(pretrained: Pretrained, args: Mapping[str, Any]) -> Any:
    require("PIL", "hf", "a vision-language model")
    from transformers import AutoProcessor

    source = pretrained
    if pretrained.adapter and not pretrained.folder and pretrained.adapter.file("processor_config.json"):
        source = pretrained.adapter
    with source.loading("processor"), quietly():
        try:
            processor = AutoProcessor.from_pretrained(source.files, **args, **source.options)
        except (ImportError, ValueError) as error:
            if "torchvision" not in str(error).lower():
                raise
            raise InputError(
                f"model.hf: the processor of {pretrained.name} needs torchvision, which is not installed. "
                "Install the torchvision that matches your torch, as pytorch.org shows."
            ) from None
    images = getattr(processor, "image_processor", None)
    if images is None or getattr(processor, "image_token", None) is None:
        raise InputError(
            f"model.hf: {pretrained.name} has no processor that puts pictures into a conversation. "
            "If it is a folder, save the model's processor there."
        )
    known = getattr(getattr(images, "valid_kwargs", None), "__annotations__", ())
    for key in args:
        if key not in known and not hasattr(processor, key) and not hasattr(type(images), key):
            raise InputError(f'data.processor_args: {type(processor).__name__} has no setting "{key}".')
    return processor
