"""The layouts of record that mpt knows, such as Alpaca's, and how each becomes what a task takes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mpt.data.records.fields import (
    as_history,
    as_image,
    as_integers,
    as_label,
    as_labels,
    as_messages,
    as_string,
    as_tags,
    as_text,
    as_text_or_messages,
    as_texts,
    as_words,
    from_cell,
)
from mpt.data.records.kinds import BadRecord, Kind, Message

Values = dict[str, Any]
Checks = Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Layout:
    title: str
    kind: Kind
    inputs: Checks
    answers: Checks = field(default_factory=dict)  # needed to train, and not to predict
    optional: Checks = field(default_factory=dict)  # absent, null or empty in any record
    convert: Callable[[Values], Values] = dict
    further: Checks = field(default_factory=dict)  # optional too, and left out by `reading.fields: basic`
    basic: bool = True  # False: `reading.fields: basic` leaves out the whole layout
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # other names of its fields
    only_aliases: bool = False  # its fields are not looked for under their own names
    fits: Callable[[Values], bool] | None = None  # asked of the first record, where names do not decide
    plain: "Layout | None" = None  # reads the same fields for a model with no chat template

    @property
    def checks(self) -> Checks:
        return {**self.inputs, **self.answers, **self.optional, **self.further}


def _turns(role: str, content: str | list[Message] | None) -> list[Message]:
    if content is None:
        return []
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _conversation(values: Values, turns: list[Message]) -> Values:
    """Many data sets keep the system prompt in a field of its own, and some repeat it as the first turn."""
    has_system = turns and isinstance(turns[0], dict) and turns[0].get("role") == "system"
    if has_system and values.get("system") not in (None, turns[0].get("content")):
        raise BadRecord('the field "system" differs from the system message. Keep one of them')
    system = [] if has_system else _turns("system", values.get("system"))
    if history := values.get("history"):
        opening = turns[:1] if has_system else []
        turns = opening + history + turns[len(opening) :]
    return {"messages": system + turns} | {name: values[name] for name in TEMPLATE_FIELDS if name in values}


def _prompted_chat(values: Values) -> Values:
    """The assistant's turns within the prompt are context, and are not learnt."""
    prompt = [
        turn | {"weight": 0} if isinstance(turn, dict) and turn.get("role") == "assistant" else turn
        for turn in _turns("user", values["prompt"])
    ]
    return _conversation(values, prompt + _turns("assistant", values.get("completion")))


def _request(values: Values) -> str:
    return "\n\n".join(values[name] for name in ("instruction", "input") if values.get(name))


def _preamble(values: Values) -> str:
    """Return the system prompt and the earlier rounds as plain text, each with a blank line after it."""
    parts = [values.get("system"), *(turn.get("content") for turn in values.get("history", ()))]
    return "".join(f"{part}\n\n" for part in parts if part)


def _completion(values: Values) -> Values:
    answer = {"completion": values["completion"]} if "completion" in values else {}
    return {"prompt": _preamble(values) + values["prompt"]} | answer


def _alpaca_chat(values: Values) -> Values:
    return _conversation(values, _turns("user", _request(values)) + _turns("assistant", values.get("output")))


def _alpaca_text(values: Values) -> Values:
    prompt = _preamble(values) + (f"{request}\n\n" if (request := _request(values)) else "")
    return {"prompt": prompt} | ({"completion": values["output"]} if "output" in values else {})


def _preference(values: Values) -> Values:
    beside = {name: values.pop(name) for name in TEMPLATE_FIELDS if name in values}
    context = {name: values.pop(name) for name in _CONTEXT if name in values}
    found = _prompt_and_answers(values)
    if isinstance(prompt := found["prompt"], str):
        found["prompt"] = _preamble(context) + prompt
    else:
        found["prompt"] = _conversation(context, prompt)["messages"]
    if isinstance(found["prompt"], str) and (given := [name for name, value in beside.items() if value]):
        raise BadRecord(f'"{given[0]}" needs a chat template. Give the prompt or the answers as messages')
    return found | beside


def _asked_preference(values: Values) -> Values:
    """Return the preference whose prompt is a conversation or an instruction."""
    return _preference(values | {"prompt": values.get("messages") or _turns("user", _request(values))})


def _plain_preference(values: Values) -> Values:
    answers = {name: values[name] for name in (*_ANSWERS, *TEMPLATE_FIELDS) if name in values}
    return _preference(answers | {"prompt": _alpaca_text(values)["prompt"]})


def _answered_preference(values: Values) -> Values:
    """Return ms-swift's preference, whose conversation ends in the chosen answer."""
    turns, rejected = values["messages"], _turns("assistant", values["rejected"])
    cut = max((at + 1 for at, role in enumerate(_roles(turns)) if role == "user"), default=len(turns))
    if cut == len(turns):
        raise BadRecord("the messages must end in the chosen answer, after a user's turn")
    if "user" in _roles(rejected):  # a whole conversation, which has the prompt in common with the other
        return _preference(values | {"chosen": turns})
    if isinstance(values["rejected"], str):  # it stands for the last turn alone
        cut = len(turns) - 1
    return _preference(values | {"prompt": turns[:cut], "chosen": turns[cut:]})


def _roles(turns: list[Any]) -> list[Any]:
    return [turn.get("role") if isinstance(turn, dict) else None for turn in turns]


def _is_unanswered(values: Values) -> bool:
    return _roles(values["messages"])[-1:] != ["assistant"]


def _words(values: Values) -> Values:
    """Return the text of the messages, for the tasks that take no conversation."""
    return {"text": as_text(values.pop("messages"))} | values


def _pairs(values: Values) -> Values:
    """Return an anchor with all its texts. FlagEmbedding's `prompt` goes before the anchor."""
    fields: Values = {"anchor": values.get("prompt", "") + values["anchor"]}
    if "positive" in values:
        positives = values["positive"] or [""]
        fields |= {"positive": positives[0]} | ({"positives": positives} if len(positives) > 1 else {})
    negatives = [
        text
        for name, texts in values.items()
        if name.startswith("negative")
        for text in texts
        if text.strip()
    ]
    if len(negatives) > 1:
        return fields | {"negatives": negatives}
    return fields | ({"negative": negatives[0]} if negatives else {})


def _has_a_tag_for_each_word(values: Values) -> bool:
    return "tags" not in values or len(values["tags"]) == len(values["tokens"])


def _tagged(values: Values) -> Values:
    if not _has_a_tag_for_each_word(values):
        raise BadRecord(f"there are {len(values['tokens'])} words, but {len(values['tags'])} tags")
    return values


def _tokenized(values: Values) -> Values:
    """Return the tokens without their padding. As in TRL, `labels` overrule the masks."""
    ids = values["input_ids"]
    for name in (each for each in ("labels", "attention_mask", *_MASKS) if each in values):
        if len(values[name]) != len(ids):
            raise BadRecord(f'there are {len(ids)} input_ids, but "{name}" has {len(values[name])} values')
    if len(values.get("seq_lengths", ())) > 1:
        raise BadRecord('"seq_lengths" packs several samples into this record. Give one in each')
    if not _labels_are_inputs(values):
        raise BadRecord('each of the "labels" must be -100, or the token at the same place of input_ids')
    masks = [values[name] for name in _MASKS if name in values]
    masks = [[label != -100 for label in values["labels"]]] if "labels" in values else masks
    places = [at for at, is_real in enumerate(values.get("attention_mask", [1] * len(ids))) if is_real]
    return {"input_ids": [ids[at] for at in places], "counted": [all(m[at] for m in masks) for at in places]}


def _labels_are_inputs(values: Values) -> bool:
    pairs = zip(values["input_ids"], values.get("labels", ()), strict=False)
    return all(label in (-100, token) for token, label in pairs)


def _lone_answer(values: Values) -> Values:
    if _roles(values["messages"]) != ["assistant"]:
        raise BadRecord(
            "the first record is a lone assistant's turn, which is plain text, and this is a conversation. "
            "Put each kind in a file of its own, and list both"
        )
    return _words(values)


def _prompt_and_answers(values: Values) -> Values:
    """The prompt, and what follows it in each answer. Answers may repeat the prompt or hold it alone."""
    prompt, chosen, rejected = (values.get(name) for name in ("prompt", "chosen", "rejected"))
    if not any(isinstance(value, list) for value in (prompt, chosen, rejected)):
        if prompt is not None:
            return values
        # Cut before white space, where a tokenizer splits anyway.
        shared = os.path.commonprefix([values["chosen"], values["rejected"]])  # noqa: RUF071
        cut = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
        return _split(values["chosen"], values["rejected"], cut)
    chosen, rejected = _turns("assistant", chosen), _turns("assistant", rejected)
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    cut = next((at for at, (a, b) in enumerate(pairs) if a != b), max(min(len(chosen), len(rejected)) - 1, 0))
    opening = chosen[0].get("role") if chosen and isinstance(chosen[0], dict) else None
    if prompt is None or (cut and opening != "assistant"):
        return _split(chosen, rejected, cut)
    return {"prompt": _turns("user", prompt), "chosen": chosen, "rejected": rejected}


def _split(chosen: Any, rejected: Any, cut: int) -> Values:
    if not cut:
        raise BadRecord('the record has no "prompt", and its two answers do not start with a common one')
    return {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}


TEMPLATE_FIELDS = dict.fromkeys(("tools", "functions", "documents", "chat_template_kwargs"), from_cell)
_BESIDE_TURNS = {"system": as_string, **TEMPLATE_FIELDS}
_ALPACA = {"instruction": as_string}, {"output": as_string}, {"input": as_string, "system": as_string}
_ANSWERS = dict.fromkeys(("chosen", "rejected"), as_text_or_messages)

_HISTORY = {"history": as_history}
_CONTEXT = {"system": as_string, **_HISTORY}
_MESSAGES = {"messages": as_messages}
_TURNS = {"messages": ("conversations", "conversation")}
_QUESTIONS = {"instruction": ("query", "question", "problem", "prompt", "input"), "input": ("context",)}
_RESPONSES = ("response", "answer", "output", "solution", "target", "targets", "completion")
_PASSAGES = ("response", "answer", "document", "passage")

TEXTS = Layout("texts", "text", {"text": as_string})
COMPLETION = Layout(
    "completions", "completion", {"prompt": as_string}, {"completion": as_string}, {}, _completion, _CONTEXT
)
PROMPTED_CHAT = Layout(
    "completions of conversations",
    "messages",
    {"prompt": as_text_or_messages},
    {"completion": as_text_or_messages},
    _BESIDE_TURNS,
    _prompted_chat,
)
PLAIN_ALPACA = Layout(
    "Alpaca instructions, with no chat template", "completion", *_ALPACA, _alpaca_text, _HISTORY
)
ALPACA = Layout(
    "Alpaca instructions", "messages", *_ALPACA, _alpaca_chat, _HISTORY | TEMPLATE_FIELDS, plain=PLAIN_ALPACA
)
_CONVERSATIONS = Layout(
    "conversations",
    "messages",
    _MESSAGES,
    optional=_BESIDE_TURNS,
    convert=lambda values: _conversation(values, values["messages"]),
)
_PLAIN_PREFERENCES = Layout(
    "preferences among answers to instructions, with no chat template",
    "preference",
    {"instruction": as_string, **_ANSWERS},
    optional={"input": as_string, **_BESIDE_TURNS, **_HISTORY},
    convert=_plain_preference,
    basic=False,
    aliases=_QUESTIONS | {"chosen": _RESPONSES, "rejected": ("rejected_response",)},
)
_LABELLED_MESSAGES = Layout(
    "labelled messages", "labelled", _MESSAGES, {"label": as_labels}, convert=_words, basic=False
)
_PAIRS = Layout(
    "pairs of texts",
    "pairs",
    {"anchor": as_text},
    {"positive": as_texts},
    {"negative": as_texts},
    _pairs,
    {"negatives": as_texts, "negative_N": as_texts},
)
_TAGGED = Layout(
    "tagged words",
    "tagged",
    {"tokens": as_words},
    {"tags": as_tags},
    convert=_tagged,
    basic=False,
    aliases={"tokens": ("words",), "tags": ("ner_tags", "labels", "label")},
)

_MASKS = ("completion_mask", "assistant_masks")
_TOKENIZED = Layout(
    "tokenized samples",
    "tokens",
    {"input_ids": as_integers},
    optional=dict.fromkeys(("labels", "attention_mask", "seq_lengths", *_MASKS), as_integers),
    convert=_tokenized,
    basic=False,
)

# A source has the first layout whose fields its first record has.
LAYOUTS = (
    # Text beside the tokens is read in their place, unless they also say which of them to learn.
    replace(
        _TOKENIZED, fits=lambda v: any(name in v for name in ("labels", *_MASKS)) and _labels_are_inputs(v)
    ),
    replace(
        _PAIRS,
        only_aliases=True,
        inputs={"anchor": as_text, "positive": as_texts},
        answers={},
        basic=False,
        aliases={
            "anchor": ("messages",),
            "positive": ("positive_messages",),
            "negative": ("negative_messages",),
        },
    ),
    Layout(
        "conversations with a rejected answer",
        "preference",
        {**_MESSAGES, "rejected": as_text_or_messages},
        optional=_BESIDE_TURNS,
        convert=_answered_preference,
        basic=False,
        aliases=_TURNS | {"rejected": ("rejected_response", "rejected_messages")},
        fits=lambda values: not _is_unanswered(values) and "chosen" not in values,
        further={"chosen": as_text_or_messages},
    ),
    Layout(
        "preferences after a conversation",
        "preference",
        {**_MESSAGES, **_ANSWERS},
        optional=_BESIDE_TURNS,
        convert=_asked_preference,
        basic=False,
        aliases=_TURNS,
        fits=_is_unanswered,
    ),
    replace(_LABELLED_MESSAGES, fits=lambda values: "label" in values and _is_unanswered(values)),
    Layout(
        "texts, each as an assistant's turn",
        "text",
        _MESSAGES,
        convert=_lone_answer,
        basic=False,
        fits=lambda values: _roles(values["messages"]) == ["assistant"],
    ),
    _CONVERSATIONS,
    COMPLETION,
    Layout(
        "preferences",
        "preference",
        {"prompt": as_text_or_messages},
        _ANSWERS,
        TEMPLATE_FIELDS,
        _preference,
        _CONTEXT,
    ),
    replace(
        _PLAIN_PREFERENCES,
        title="preferences among answers to instructions",
        convert=_asked_preference,
        plain=_PLAIN_PREFERENCES,
    ),
    Layout("preferences", "preference", _ANSWERS, {}, TEMPLATE_FIELDS, _preference, _CONTEXT),
    Layout(
        "ShareGPT conversations",
        "messages",
        {"conversations": as_messages},
        optional=_BESIDE_TURNS,
        convert=lambda values: _conversation(values, values["conversations"]),
    ),
    ALPACA,
    _PAIRS,
    replace(_TAGGED, fits=_has_a_tag_for_each_word),
    Layout(
        "labelled texts",
        "labelled",
        {"text": as_string},
        {"label": as_labels},
        further={"text_pair": as_string},
        aliases={"text_pair": ("text_b",)},
    ),
    Layout("labelled images", "image", {"image": as_image}, {"label": as_label}),
    TEXTS,
    # Other tools' names for the same fields, which are tried when none of the above fits.
    replace(_CONVERSATIONS, aliases=_TURNS),
    replace(ALPACA, title="questions and answers", aliases=_QUESTIONS | {"output": _RESPONSES}),
    Layout(
        "labelled pairs of texts",
        "labelled",
        {"text": as_string, "text_pair": as_string},
        {"label": as_labels},
        aliases={
            "text": ("sentence1", "premise", "text_a", "text1", "question1", "query", "question"),
            "text_pair": ("sentence2", "hypothesis", "text_b", "text2", "question2", "sentence", *_PASSAGES),
            "label": ("labels", "score"),
        },
    ),
    replace(
        _PAIRS,
        further={**_PAIRS.further, "prompt": as_string},
        aliases={
            "anchor": ("query", "question", "sentence1", "messages"),
            "positive": ("pos", "positives", "sentence2", *_PASSAGES),
            "negative": ("neg", "rejected_response", "hard_negatives"),
        },
    ),
    Layout(
        "labelled texts",
        "labelled",
        {"text": as_string},
        {"label": as_labels},
        aliases={"text": ("sentence",)},
    ),
    _LABELLED_MESSAGES,
    replace(_TAGGED, fits=lambda values: bool(values["tokens"])),
    _TOKENIZED,
)
