"""Generating text: with transformers' `generate`, or byte by byte with a model that has no tokenizer."""

import inspect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from mpt.data.pretrained import quietly
from mpt.data.records.kinds import BadRecord
from mpt.models.stop_tokens import stop_ids, stop_text
from mpt.tasks.prediction import REMARK, OnText, Prediction, Sampling, device_of

__all__ = ["AnswerDecoder", "Sampling", "generate", "generate_bytes"]

UNFINISHED = "have a prediction that was cut short. --max-new-tokens sets how long one may be"
SHORTENED = "have a prompt that is too long for the model, which was given only its end"


def generate(
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    sampling: Sampling,
    chat: bool = False,
    pictures: Sequence[Mapping[str, torch.Tensor]] = (),
) -> list[Prediction]:
    """The text that a Hugging Face model writes after each prompt, as it would for that prompt alone.

    With `chat`, it also stops at the plain text that the chat template ends an answer with, if any.
    `pictures` are each prompt's further inputs. A prompt that has some runs alone.
    """
    if not all(prompts):
        raise BadRecord("the prompt is empty")
    fitted = [_fit(model.config, prompt, sampling.max_new_tokens) for prompt in prompts]
    padded = _can_pad(model)

    pictures = pictures or [{}] * len(prompts)

    def batch_of(row: int) -> tuple[int, int, int]:
        return fitted[row][1], 0 if padded else len(fitted[row][0]), row if pictures[row] else -1

    predictions: dict[int, Prediction] = {}
    for (most, *_), group in itertools.groupby(sorted(range(len(prompts)), key=batch_of), batch_of):
        rows = list(group)
        text = AnswerDecoder.of(model, tokenizer, chat, sampling.on_text)
        written = _generate(model, [fitted[row][0] for row in rows], most, sampling, text, pictures[rows[0]])
        for row, tokens in zip(rows, written, strict=True):
            answer, stopped = text.decode(tokens)
            shortened = len(fitted[row][0]) < len(prompts[row])
            predictions[row] = _prediction(
                answer, SHORTENED if shortened else None if stopped else UNFINISHED
            )
    return [predictions[row] for row in range(len(prompts))]


def generate_bytes(
    model: nn.Module, prompts: list[list[int]], window: int, sampling: Sampling
) -> list[Prediction]:
    """The text that a model of bytes writes after each prompt, up to a zero byte. It sees `window` bytes."""
    if not all(prompts):
        raise BadRecord("the prompt is empty")
    device = device_of(model)
    written: list[list[int]] = [[] for _ in prompts]
    text = AnswerDecoder(_Bytes(), [0], on_text=sampling.on_text)
    for _ in range(sampling.max_new_tokens):
        if not (rows := [row for row, tokens in enumerate(written) if tokens[-1:] != [0]]):
            break
        seen = [torch.tensor((prompts[row] + written[row])[-window:]) for row in rows]
        output = model(pad_sequence(seen, batch_first=True).to(device))
        logits = getattr(output, "logits", output)[range(len(rows)), [len(tokens) - 1 for tokens in seen]]
        for row, token in zip(rows, _draw(logits[:, :256].float(), sampling).tolist(), strict=True):
            written[row].append(token)
        text.show(written[0])
    text.show(written[0], finished=True)
    return [
        _prediction(answer, None if stopped else UNFINISHED) for answer, stopped in map(text.decode, written)
    ]


def _prediction(text: str, remark: str | None) -> Prediction:
    return {"prediction": text} | ({REMARK: remark} if remark else {})


def _fit(config: Any, prompt: list[int], wanted: int) -> tuple[list[int], int]:
    """The part of a prompt that the model has positions for, and how many tokens it can add."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return prompt, wanted
    if config.is_encoder_decoder:
        return prompt[-positions:], min(wanted, positions - 1)
    if len(prompt) >= positions:
        prompt = prompt[-(positions - min(wanted, positions // 2)) :]
    return prompt, min(wanted, positions - len(prompt))


def _can_pad(model: Any) -> bool:
    """Padding on the left moves every token, unless the model is told their positions."""
    bare = model.get_base_model() if hasattr(model, "get_base_model") else model
    return bare.config.is_encoder_decoder or "position_ids" in inspect.signature(bare.forward).parameters


def _generate(
    model: Any,
    prompts: list[list[int]],
    most: int,
    sampling: Sampling,
    text: "AnswerDecoder",
    pictures: Mapping[str, torch.Tensor],
) -> list[list[int]]:
    side = "right" if model.config.is_encoder_decoder else "left"
    pad_id, device = text.tokenizer.pad_token_id or 0, device_of(model)
    rows = [torch.tensor(prompt) for prompt in prompts]
    inputs = pad_sequence(rows, True, pad_id, side).to(device)
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side).to(device)
    settings: dict[str, Any] = {"do_sample": False}
    if sampling.temperature:
        settings = {
            "do_sample": True,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": 0,
        }
    if text.ending:
        settings |= {"stop_strings": [text.ending], "tokenizer": text.tokenizer}
    if text.on_text:
        settings["streamer"] = _Streamer(text)
    with quietly():
        output = model.generate(
            input_ids=inputs,
            attention_mask=mask,
            max_new_tokens=most,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            pad_token_id=pad_id,
            eos_token_id=text.stops or None,
            return_dict_in_generate=False,
            **settings,
            **{name: value.to(device) for name, value in pictures.items()},
        )
    return output[:, 1 if model.config.is_encoder_decoder else inputs.shape[1] :].tolist()


def _draw(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if not sampling.temperature:
        return logits.argmax(-1)
    chances, tokens = (logits / sampling.temperature).softmax(-1).sort(descending=True)
    chances[chances.cumsum(-1) - chances >= sampling.top_p] = 0
    return tokens.gather(-1, chances.multinomial(1))[:, 0]


class _Bytes:
    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return bytes(tokens).decode(errors="replace")


@dataclass
class AnswerDecoder:
    """Turns new tokens into the text before whatever stops it. Special tokens are a part of that text."""

    tokenizer: Any
    stops: list[int]
    ending: str | None = None
    markers: Collection[int] = ()  # the tokens that a tokenizer puts around every answer, such as BART's <s>
    on_text: OnText | None = None
    _shown: int = 0

    @classmethod
    def of(cls, model: Any, tokenizer: Any, chat: bool, on_text: OnText | None = None) -> "AnswerDecoder":
        settings, markers = model.generation_config, []
        if model.config.is_encoder_decoder:
            starts = [settings.decoder_start_token_id, settings.forced_bos_token_id]
            markers = [*starts, *tokenizer(text_target="")["input_ids"]]
        ending = stop_text(tokenizer) if chat else None
        return cls(tokenizer, stop_ids(settings, tokenizer), ending, markers, on_text)

    def decode(self, tokens: list[int]) -> tuple[str, bool]:
        """The text, and whether the model stopped."""
        kept = list(itertools.takewhile(lambda token: token not in self.stops, tokens))
        text = self.tokenizer.decode([t for t in kept if t not in self.markers], skip_special_tokens=False)
        if self.ending and self.ending in text:
            return text.partition(self.ending)[0], True
        return text, len(kept) < len(tokens)

    def show(self, tokens: list[int], finished: bool = False) -> None:
        """Pass on the text that is new, and that no later token can change."""
        if self.on_text is None:
            return
        text = self.decode(tokens)[0]
        if not finished:  # the end may be half of a character, or the start of the ending
            text = text.rstrip("\ufffd ")
            text = text[: max(0, len(text) - len(self.ending or ""))]
        if len(text) > self._shown:
            self.on_text(text[self._shown :])
            self._shown = len(text)


class _Streamer:
    """What `generate` hands each token to, after the prompt."""

    def __init__(self, text: AnswerDecoder) -> None:
        self._text = text
        self._tokens: list[int] | None = None

    def put(self, tokens: torch.Tensor) -> None:
        self._tokens = [] if self._tokens is None else self._tokens + tokens.flatten().tolist()
        self._text.show(self._tokens)

    def end(self) -> None:
        self._text.show(self._tokens or [], finished=True)
