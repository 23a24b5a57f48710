"""What a causal language model writes after a prompt, a text or a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpt.data.batches import IGNORE
from mpt.data.records.conversations import read_conversation
from mpt.data.records.kinds import BadRecord, Example
from mpt.tasks.generation import generate, generate_bytes
from mpt.tasks.prediction import Prediction, Sampling
from mpt.tasks.task import Task


def continue_records(
    task: Task, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
) -> list[Prediction]:
    """For a model that was trained on conversations, a bare prompt or text is the user's turn."""
    chats = [_messages(record, task.trained_on == "messages") for record in records]
    prompts = [_prompt(task, record, messages) for record, messages in zip(records, chats, strict=True)]
    return continue_tokens(task, model, prompts, sampling, chat=chats[0] is not None)


def continue_tokens(
    task: Task, model: nn.Module, prompts: list[list[int]], sampling: Sampling, chat: bool = False
) -> list[Prediction]:
    if task.pretrained is None:
        return generate_bytes(model, prompts, task.length_limit(), sampling)
    return generate(model, task.pretrained.tokenizer, prompts, sampling, chat)


def split_last_answers(
    inputs: Mapping[str, Tensor], labels: Tensor | None
) -> list[tuple[list[int], list[int]]]:
    """For each row of a batch, its tokens before the last run of counted ones, and that run.

    Where every token counts, there is no prompt, and the run is the whole row.
    """
    rows = inputs["input_ids"]
    real = inputs["attention_mask"] != 0 if "attention_mask" in inputs else torch.ones_like(rows).bool()
    pairs = []
    for tokens, kept, counts in zip(rows, real, real if labels is None else labels != IGNORE, strict=True):
        tokens, counted = tokens[kept].tolist(), counts[kept].tolist()
        end = max((at + 1 for at, counts in enumerate(counted) if counts), default=len(counted))
        start = max((at + 1 for at in range(end) if not counted[at]), default=0)
        pairs.append((tokens[:start], tokens[start:end]))
    return pairs


def _messages(record: Mapping[str, Any], as_chat: bool) -> Any:
    given = next((record[name] for name in ("messages", "prompt", "text") if name in record), None)
    if given is None:
        raise BadRecord("a language model needs messages, a prompt or a text to go on from")
    if isinstance(given, str):
        return [{"role": "user", "content": given}] if as_chat else None
    return given


def _prompt(task: Task, record: Mapping[str, Any], messages: Any) -> list[int]:
    encoder = task.encoder
    config = task.pretrained and task.pretrained.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    limit = positions if positions and positions > 0 else None
    if messages is not None:
        text = encoder.chat.prompt(read_conversation(messages, record).without_last_answer())
        return encoder.encode([Example(encoder.shortened(text, limit))], special=False)[0].tokens.tolist()
    text = encoder.shortened(record["prompt"] if "prompt" in record else record["text"], limit)
    tokens, bare = (encoder.encode([Example(text)], special)[0].tokens.tolist() for special in (True, False))
    # Some tokenizers close every text, and the model would take the prompt as finished.
    return tokens[:-1] if tokens[-1:] == [encoder.end_id] != bare[-1:] else tokens
