"""What `Task.predict` takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mpt.data.records.kinds import BadRecord, Example
from mpt.data.text.encoders import Encoder

# "prediction", and "score" for a class. A row of `mpt predict` is the record's own fields and these.
Prediction = dict[str, Any]
# Under this key, a prediction says how its record was cut. It goes on from "3 of 10 records ...".
REMARK = "mpt.remark"

OnText = Callable[[str], None]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    on_text: OnText | None = None  # is given each new piece of text, where there is one prompt


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def encode_inputs(encoder: Encoder, texts: list[Any], limit: int) -> tuple[list[Tensor], list[Prediction]]:
    """Each text's tokens as an encoder gets them in training, and the remark on each that was cut."""
    examples = [Example(encoder.shortened(text, limit)) for text in texts]
    rows = [torch.tensor(part.tokens, dtype=torch.int64) for part in encoder.encode(examples, True, limit)]
    if not all(map(len, rows)):
        raise BadRecord("the text is empty")
    cut = {REMARK: f"were cut to {limit} tokens, as in training"}
    return rows, [cut if len(whole.tokens) > limit else {} for whole in encoder.encode(examples, True)]


def class_predictions(logits: Tensor, names: list[str] | None) -> list[Prediction]:
    """The likeliest class of each row and its probability. A class without a name is given by its index."""
    scores, classes = logits.float().softmax(-1).max(-1)
    return [
        {"prediction": names[index] if names and index < len(names) else index, "score": score}
        for index, score in zip(classes.tolist(), scores.tolist(), strict=True)
    ]
