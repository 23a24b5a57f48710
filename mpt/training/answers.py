"""A few held-out prompts, which a generating model answers before and after training, for the report."""

from typing import Any

from torch import nn

from mpt.data.source import Source, spread
from mpt.runs.events import Answer
from mpt.tasks.generation import AnswerDecoder, generate
from mpt.tasks.prediction import REMARK, Sampling
from mpt.tasks.task import Task

DEFAULT_PROMPTS = 3
CANDIDATES = 4  # samples looked at for each prompt; the shortest cost least, and read best
MOST_NEW_TOKENS = 48
PROMPT_CHARACTERS = 600


def answer_prompts(task: Task, model: nn.Module, source: Source, count: int) -> list[Answer]:
    """The model's greedy answers to `count` prompts of `source`. They are the same prompts each time."""
    assert task.pretrained is not None
    pairs: dict[tuple[int, ...], list[int]] = {}
    for index in spread(source.size or count, CANDIDATES * count):
        for prompt, reference in task.prompts_of(source.fetch(index[None], 0))[:1]:
            pairs.setdefault(tuple(prompt), reference)
    prompts = sorted(filter(None, pairs), key=len)[:count]
    if not prompts:
        return []
    tokenizer = task.pretrained.tokenizer
    sampling = Sampling(min(MOST_NEW_TOKENS, 8 + 2 * max(len(pairs[prompt]) for prompt in prompts)))
    chat = task.trained_on == "messages"
    written = generate(model, tokenizer, list(map(list, prompts)), sampling, chat)
    decoder = AnswerDecoder.of(model, tokenizer, chat)
    return [
        Answer(
            prompt=_ending(_prompt_text(tokenizer, prompt)),
            reference=decoder.decode(pairs[prompt][:MOST_NEW_TOKENS])[0].strip()
            + "…" * (len(pairs[prompt]) > MOST_NEW_TOKENS),
            text=answer["prediction"] + "…" * (REMARK in answer),
        )
        for prompt, answer in zip(prompts, written, strict=True)
    ]


def _prompt_text(tokenizer: Any, tokens: tuple[int, ...]) -> str:
    """Return a prompt with its own special tokens, and without those of the tokenizer and the template."""
    template, added = str(tokenizer.chat_template), tokenizer.added_tokens_decoder
    hidden = {*tokenizer("")["input_ids"], tokenizer.bos_token_id, tokenizer.eos_token_id}
    hidden |= {index for index, token in added.items() if token.special and token.content in template}
    return tokenizer.decode([token for token in tokens if token not in hidden]).strip()


def _ending(text: str) -> str:
    return text if len(text) <= PROMPT_CHARACTERS else f"…{text[-PROMPT_CHARACTERS:]}"
