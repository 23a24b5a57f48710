"""Training samples as the model gets them, in words, for `mpt check`."""

import dataclasses
import itertools
import reprlib
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from mpt.data.batches import IGNORE, TARGET_KEYS
from mpt.data.source import Source
from mpt.models.spec import CAUSAL_LM
from mpt.runs.events import Sampled, SamplePart
from mpt.runs.units import plural
from mpt.tasks.task import Task

MOST_PARTS = 24
MOST_VALUES = 8  # of a tensor that is shown whole

Decode = Callable[[list[int]], str]


def view_samples(train: Source, task: Task, count: int) -> Iterator[Sampled]:
    """The first `count` samples, each through the collate function on its own."""
    for index in range(min(count, train.size or count)):
        try:
            batch = train.fetch(np.array([index]), 0)
        except Exception as error:  # a collate may need several samples; the dry run reports real failures
            parts = [SamplePart(name="", summary=f"cannot be fetched on its own: {error}")]
        else:
            parts = list(itertools.islice(_parts(batch, task), MOST_PARTS))
        yield Sampled(index=index, parts=parts)


def _parts(batch: Any, task: Task) -> Iterator[SamplePart]:
    rest = dict(_named_leaves(batch))
    if task.pretrained is not None and isinstance(batch, Mapping):
        for name in [name for name in rest if name.endswith("input_ids") and torch.is_tensor(rest[name])]:
            yield from _token_parts(rest, name.removesuffix("input_ids"), task)
    elif task.max_length is not None and list(rest) == ["input", "target"] and _is_integral(rest["input"]):
        yield _byte_part(rest)
    for name, value in rest.items():
        is_label = name in TARGET_KEYS and _is_integral(value) and value.numel() == 1
        names = task.labels.names or ()
        word = names[int(value)] if is_label and 0 <= int(value) < len(names) else ""
        yield SamplePart(
            name=name, summary=_summary(value) + (f" ({word})" if word.strip(string.digits) else "")
        )


def _token_parts(rest: dict[str, Any], prefix: str, task: Task) -> Iterator[SamplePart]:
    """Take one group of `input_ids`, `attention_mask` and `labels` out of `rest`, and decode it."""
    assert task.pretrained is not None
    tokenizer, name = task.pretrained.tokenizer, f"{prefix}input_ids"

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    tokens, labels = rest.pop(name), rest.get(f"{prefix}labels")
    real = torch.ones_like(tokens, dtype=torch.bool)
    if _same_shape(rest.get(f"{prefix}attention_mask"), tokens):
        real = rest.pop(f"{prefix}attention_mask") != 0
    has_decoder = getattr(task.pretrained.config, "is_encoder_decoder", False)
    counted = None
    # Without labels every token counts, unless a step of the user's decides.
    is_causal = task.head is not None and task.head.peft_type == CAUSAL_LM.peft_type
    if is_causal and (_same_shape(labels, tokens) or (labels is None and not task.config.step)):
        counted = real.clone() if labels is None else rest.pop(f"{prefix}labels") != IGNORE
        counted[..., 0] = False  # nothing comes before it to predict it from
    elif not has_decoder and _same_shape(labels, tokens) and tokens.equal(rest[f"{prefix}labels"]):
        del rest[f"{prefix}labels"]  # a copy of the tokens, which this task does not predict
    rows = tokens.reshape(-1, tokens.shape[-1])
    names = [name] if len(rows) == 1 else [f"{name}[{row}]" for row in range(len(rows))]
    if "preference" in task.kinds and len(rows) == 2:
        names = ["chosen", "rejected"]
    for row, keep in enumerate(real.reshape(rows.shape)):
        flags = None if counted is None else counted.reshape(rows.shape)[row][keep].tolist()
        yield _text_part(names[row], rows[row][keep].tolist(), flags, decode)
    if has_decoder and _is_integral(labels) and labels.ndim == 2:
        answer = [token for token in rest.pop(f"{prefix}labels")[0].tolist() if token != IGNORE]
        yield _text_part(f"{prefix}labels", answer, [True] * len(answer), decode)


def _byte_part(rest: dict[str, Any]) -> SamplePart:
    def decode(ids: list[int]) -> str:
        return bytes(token % 256 for token in ids).decode(errors="replace").replace("\0", "<end>")

    tokens = rest.pop("input").flatten().tolist()
    if not _is_integral(rest["target"]) or rest["target"].ndim < 2:
        return _text_part("input", tokens, None, decode)
    # The target is the input one token later, so its last token ends the text.
    targets = rest.pop("target").flatten().tolist()
    tokens += [targets[-1]] if targets[-1] != IGNORE else []
    return _text_part("tokens", tokens, [False, *(t != IGNORE for t in targets)][: len(tokens)], decode)


def _text_part(name: str, tokens: list[int], counted: Sequence[bool] | None, decode: Decode) -> SamplePart:
    """Each piece is what it adds to the text so far, since a token alone may lose its leading space."""
    pieces, end, shown = [], 0, 0
    for flag, run in itertools.groupby(counted or [False] * len(tokens)):
        end += len(list(run))
        text = decode(tokens[:end])
        text = text if end == len(tokens) else text.rstrip("\ufffd")  # half a character waits for the rest
        pieces.append((text[shown:], flag))
        shown = len(text)
    summary = plural(len(tokens), "token") + ("" if counted is None else f", {sum(counted):,} counted")
    return SamplePart(name=name, summary=summary, pieces=pieces)


def _named_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list) and not all(isinstance(item, str) for item in value):
        pair = ("input", "target") if len(value) == 2 and not name else range(len(value))
        value = dict(zip(getattr(value, "_fields", pair), value, strict=True))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def _summary(value: Any) -> str:
    if not isinstance(value, Tensor):
        return reprlib.repr(value)
    kind = str(value.dtype).removeprefix("torch.")
    if value.is_nested:
        return f"{kind}, nested"
    value = value[0] if value.ndim and len(value) == 1 and value.layout == torch.strided else value
    kind += f" {tuple(value.shape)}" if value.ndim else ""
    if value.layout != torch.strided or value.is_complex() or not value.numel():
        return kind
    if value.numel() <= MOST_VALUES:
        items = value.flatten().tolist()
        return f"{kind}: {', '.join(f'{n:.4g}' if isinstance(n, float) else str(n) for n in items)}"
    numbers = value.detach().double()
    return f"{kind}: from {numbers.min():.4g} to {numbers.max():.4g}, mean {numbers.mean():.4g}"


def _is_integral(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_floating_point() and not value.is_complex()


def _same_shape(value: Any, tokens: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == tokens.shape
