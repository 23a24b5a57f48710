"""Comparing a GGUF file, as llama.cpp runs it, with the run: a prompt's tokens, the stop, and an answer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpt.data.pretrained import Pretrained, quietly
from mpt.data.records.conversations import Conversation
from mpt.data.text.chat import ChatTemplate
from mpt.errors import MptError
from mpt.export.llama_cpp import Ask, LlamaCpp
from mpt.models.mapped import release_pages, unmap_read_pages
from mpt.models.merge import fp32_copy
from mpt.models.restore import RunModel
from mpt.models.stop_tokens import stop_ids, stop_text
from mpt.models.streaming import blocks_of

ANSWER_TOKENS = 16
# How far a token of llama.cpp's may lie under the run's own choice, in logits. Rounding can turn a near tie.
NEAR_TIE = 0.5
_TEXTS = ("Hello! What can you help me with?", "It's 12,345 km away.\n\nA café costs €3.50, doesn't it?")
_HEAD_ROWS = 4096


class Prompt(NamedTuple):
    source: Any  # a text, or a list of messages
    tokens: list[int]


@dataclass(frozen=True)
class Expected:
    """How the run reads a prompt and ends an answer."""

    tokenizer: Any
    chat: bool
    prompts: list[Prompt]
    stops: list[int]  # the tokens that training ended answers with, the usual one first
    other_stops: list[int]  # those that the base also stops at
    ending: str | None  # ends an answer, where the template has no token for that

    @classmethod
    def of(cls, saved: RunModel, files: Pretrained) -> "Expected":
        """`files` is the run's exported folder."""
        from transformers import GenerationConfig

        tokenizer, trained_on = files.tokenizer, saved.spec.trained_on
        chat = tokenizer.chat_template is not None and trained_on in ("messages", None)
        ends = [tokenizer.eos_token] if tokenizer.eos_token else []
        if chat:
            template = ChatTemplate(tokenizer)
            ends = list(template.format.stop_tokens) or ends
            turns = zip(("user", "assistant", "user"), (_TEXTS[0], "Ask me.", _TEXTS[1]), strict=True)
            messages = [{"role": role, "content": text} for role, text in turns]
            prompts = [
                Prompt(part, tokenizer.encode(template.prompt(Conversation(part)), add_special_tokens=False))
                for part in (messages[:1], messages)
            ]
        else:  # as in `mpt predict`, a prompt is not closed
            prompts = [
                Prompt(text, tokens[:-1] if tokens[-1] == tokenizer.eos_token_id else tokens)
                for text, tokens in zip(_TEXTS, tokenizer(list(_TEXTS))["input_ids"], strict=True)
            ]
        stops = tokenizer.convert_tokens_to_ids(ends)
        known = stop_ids(GenerationConfig.from_pretrained(files.files), tokenizer)
        others = [token for token in known if token not in stops and token < len(tokenizer)]
        return cls(tokenizer, chat, prompts, stops, others, stop_text(tokenizer) if chat else None)


def check_gguf(tools: LlamaCpp, file: Path, plain: Path, saved: RunModel, expected: Expected) -> list[str]:
    """Raise if llama.cpp runs `file` differently from the run. `plain` is the file before quantizing."""
    prompt, decode = expected.prompts[0].tokens, expected.tokenizer.decode
    context = len(prompt) + 4 * ANSWER_TOKENS
    with tools.serving(file, context) as ask:
        remarks = _check_prompts(ask, expected) + _check_stops(ask, expected)
        answer = _complete(ask, prompt, ANSWER_TOKENS)["tokens"]
    if (parting := _parting(saved, prompt, answer)) is None:
        return [
            *remarks,
            "In llama.cpp, a prompt's token ids, the start of an answer and the stop are the run's.",
        ]
    if file != plain:  # quantizing may change an answer, and converting may not
        changed = (
            f"Quantizing changed an answer. To {_TEXTS[0]!r}, the file says {decode(answer)!r}, and the "
            f"run's model begins {decode(parting)!r}. A type with more bits stays closer."
        )
        with tools.serving(plain, context) as ask:
            answer = _complete(ask, prompt, ANSWER_TOKENS)["tokens"]
        if (parting := _parting(saved, prompt, answer)) is None:
            return [
                *remarks,
                "In llama.cpp, a prompt's token ids and the stop are the run's, and so was the start of an "
                "answer before quantizing.",
                changed,
            ]
    raise _differs(
        f"the answer differs. To {_TEXTS[0]!r}, llama.cpp answers {decode(answer)!r}, and the run's model "
        f"begins {decode(parting)!r}. Try --dtype fp32, or a newer llama.cpp."
    )


def _check_prompts(ask: Ask, expected: Expected) -> list[str]:
    def read(prompt: Prompt, **options: Any) -> list[int]:
        text = prompt.source
        if expected.chat:
            text = ask("/apply-template", {"messages": prompt.source, **options})["prompt"]
        return ask("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]

    remarks = []
    for prompt in expected.prompts:
        if (theirs := read(prompt)) == prompt.tokens:
            continue
        if expected.chat and read(prompt, chat_template_kwargs={"enable_thinking": False}) == prompt.tokens:
            remarks = [
                "llama.cpp turns this template's thinking on. For the run's prompts, pass --reasoning off."
            ]
            continue
        texts = [expected.tokenizer.decode(tokens) for tokens in (theirs, prompt.tokens)]
        if expected.chat and texts[0] != texts[1]:
            raise _differs(
                f"the chat template differs. llama.cpp writes {texts[0]!r}, and the run wrote {texts[1]!r}. "
                "Try a newer llama.cpp, or train with a data.chat_template that it can run."
            )
        raise _differs(
            f"the token ids differ. llama.cpp reads {texts[1]!r} as {theirs}, and the run read it as "
            f"{prompt.tokens}. Try a newer llama.cpp."
        )
    return remarks


def _check_stops(ask: Ask, expected: Expected) -> list[str]:
    """Make llama.cpp write each stop token, and see whether it goes on."""
    missed = [
        token
        for token in expected.stops
        if _complete(ask, expected.prompts[0].tokens, 2, logit_bias=[[token, 1e4]])["stop_type"] != "eos"
    ]
    texts = expected.tokenizer.convert_ids_to_tokens(missed)
    if missed and missed[0] == expected.stops[0]:
        raise _differs(
            f"the stop differs. The run ends an answer with {texts[0]} (token {missed[0]}), and llama.cpp "
            "goes on after it. Try a newer llama.cpp."
        )
    return [
        f"The run also ends answers with {text!r}, and a GGUF file cannot say so. The Modelfile does; give "
        "llama.cpp that text as a stop of its own."
        for text in (*texts, expected.ending)
        if text
    ]


def _complete(ask: Ask, prompt: list[int], most: int, **options: Any) -> dict[str, Any]:
    greedy = {"temperature": 0, "samplers": ["temperature"], "return_tokens": True}
    return ask("/completion", {"prompt": prompt, "n_predict": most, **greedy, **options})


def _differs(what: str) -> MptError:
    return MptError(f"the GGUF file failed its check in llama.cpp, and was not kept: {what}")


def _parting(saved: RunModel, prompt: list[int], answer: list[int]) -> list[int] | None:
    """Return the run's answer up to its first token that clearly is not that of `answer`, if it has one."""
    logits = _logits(saved, prompt + answer[:-1])[len(prompt) - 1 :]
    for place, (token, scores) in enumerate(zip(answer, logits, strict=True)):
        if not scores.max() - scores[token] <= NEAR_TIE:
            return [*answer[:place], int(scores.argmax())]
    return None


@torch.no_grad()
def _logits(saved: RunModel, tokens: list[int]) -> Tensor:
    """Run the unmerged model once, in fp32, with one block of it in memory at a time."""
    model = saved.mapped()
    blocks = blocks_of(model)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    large = {weight for module in (*blocks, *ends) for weight in module.parameters()}
    for weight in set(model.parameters()) - large:
        weight.data = weight.data.float()
    for block in blocks:
        block.forward = functools.partial(_forward_on_copy, block)
    with quietly(), _WidenedOnUse():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def _forward_on_copy(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    output = type(block).forward(copy := fp32_copy(block), *args, **kwargs)
    for weight in copy.parameters():  # the copy lies in a cycle, and would wait for the garbage collector
        weight.data = weight.new_empty(0)
    unmap_read_pages(block.parameters())
    return output


class _WidenedOnUse(TorchFunctionMode):
    """Computes the embedding and the head in fp32, without an fp32 copy of their weights."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and len(args[1]) > _HEAD_ROWS:
            inputs, weight = args[:2]
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            parts = []
            for rows in weight.split(_HEAD_ROWS):
                parts.append(F.linear(inputs.float(), rows.float()))
                release_pages([weight])
            return torch.cat(parts, -1) + (0 if bias is None else bias)
        if func is F.linear:
            args = [each if each is None else each.float() for each in args]
        result = func(*args, **(kwargs or {}))
        return result.float() if func is F.embedding else result
