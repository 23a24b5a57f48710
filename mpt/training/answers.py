"""A few held-out prompts, which a generating model answers before and after training, for the report."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from mpt.data.source import Source, spread
from mpt.runs.events import Answer
from mpt.tasks.generation import AnswerDecoder, generate
from mpt.tasks.prediction import REMARK, Sampling
from mpt.tasks.task import Task

DEFAULT_PROMPTS = 3
CANDIDATES = 4  # samples looked at for each prompt; the shortest cost least, and read best
MOST_NEW_TOKENS = 48
PROMPT_CHARACTERS = 600


class _Question(NamedTuple):
    prompt: list[int]
    reference: list[int]
    pictures: dict[str, Tensor]


def answer_prompts(task: Task, model: nn.Module, source: Source, count: int) -> list[Answer]:
    """The model's greedy answers to `count` prompts of `source`. They are the same prompts each time."""
    assert task.pretrained is not None
    found: dict[tuple[int, ...], _Question] = {}
    for index in spread(source.size or count, CANDIDATES * count):
        batch = source.fetch(index[None], 0)
        for prompt, reference in task.prompts_of(batch)[:1]:
            pictures = task.pictures_of(batch, len(prompt))
            key = (*prompt, index) if "pixel_values" in pictures else tuple(prompt)
            found.setdefault(key, _Question(prompt, reference, pictures))
    questions = sorted((each for each in found.values() if each.prompt), key=lambda q: len(q.prompt))[:count]
    if not questions:
        return []
    prompts, references, shown = zip(*questions, strict=True)
    tokenizer = task.pretrained.tokenizer
    sampling = Sampling(min(MOST_NEW_TOKENS, 8 + 2 * max(map(len, references))))
    chat = task.trained_on == "messages"
    written = generate(model, tokenizer, list(prompts), sampling, chat, shown)
    decoder = AnswerDecoder.of(model, tokenizer, chat)
    return [
        Answer(
            prompt=_ending(_prompt_text(tokenizer, prompt)),
            reference=decoder.decode(reference[:MOST_NEW_TOKENS])[0].strip()
            + "…" * (len(reference) > MOST_NEW_TOKENS),
            text=answer["prediction"] + "…" * (REMARK in answer),
        )
        for prompt, reference, answer in zip(prompts, references, written, strict=True)
    ]


def _prompt_text(tokenizer: Any, tokens: list[int]) -> str:
    """Return a prompt with its own special tokens, and without those of the tokenizer and the template."""
    template, added = str(tokenizer.chat_template), tokenizer.added_tokens_decoder
    hidden = {*tokenizer("")["input_ids"], tokenizer.bos_token_id, tokenizer.eos_token_id}
    hidden |= {index for index, token in added.items() if token.special and token.content in template}
    return tokenizer.decode([token for token in tokens if token not in hidden]).strip()


def _ending(text: str) -> str:
    return text if len(text) <= PROMPT_CHARACTERS else f"…{text[-PROMPT_CHARACTERS:]}"
