"""From text to tokens: bytes for mpt's own and users' models, a Hugging Face model's tokenizer otherwise."""

import hashlib
import re
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpt.data.records.kinds import BadRecord, Example, Span
from mpt.data.text.chat import ChatTemplate

_LINE_BREAK = re.compile("\n|Ċ|<0x0A>")  # as itself, in byte-level BPE, and as SentencePiece's byte
END_CHARACTERS = 1 << 16  # the least that is kept of each end of a long text
SEAM_TOKENS = 256  # next to a cut in the text, these may differ from those of the whole


class Encoded(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray | None  # for each token, whether the loss counts it; None: all


class Encoder(Protocol):
    vocabulary: int
    end_id: int | None  # closes a document
    pad_id: int

    def identity(self) -> object:
        """All that the tokens depend on."""

    def encode(self, examples: list[Example], special: bool, limit: int | None = None) -> list[Encoded]:
        """With `special`, the model's own markers are added. A cut to `limit` tokens keeps them."""

    def shortened(self, text: str, limit: int | None) -> str:
        """Return a text that is cheap to encode, and is cut to the same `limit` tokens from either end."""

    def without_space_after_end(self, text: str) -> str:
        """A chat template may put a line break after its last end token, which would earn a second one."""

    def line_ends(self) -> list[int]:
        """Return the tokens that end a line: those with a line break, and the markers around a document."""

    @property
    def chat(self) -> ChatTemplate:
        """Raises `BadRecord` where there is no chat template."""


class ByteEncoder:
    vocabulary = 256
    end_id: int | None = 0
    pad_id = 0

    def identity(self) -> object:
        return "bytes"

    def encode(self, examples: list[Example], special: bool, limit: int | None = None) -> list[Encoded]:
        encoded = []
        for example in examples:
            tokens = np.frombuffer(example.text.encode(), np.uint8)[:limit]
            counted = None
            if example.counted is not None:
                counted = np.zeros(len(tokens), bool)
                for span in example.counted:
                    start, end = (len(example.text[:at].encode()) for at in span)
                    counted[start:end] = True
            encoded.append(Encoded(tokens, counted))
        return encoded

    def shortened(self, text: str, limit: int | None) -> str:
        return text

    def without_space_after_end(self, text: str) -> str:
        return text

    def line_ends(self) -> list[int]:
        return [0, ord("\n")]

    @property
    def chat(self) -> ChatTemplate:
        raise BadRecord("records of messages need a chat template, and so a tokenizer. Use model.hf")


class TokenizerEncoder:
    def __init__(self, tokenizer: Any, pad_id: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = len(tokenizer)
        self.end_id: int | None = tokenizer.eos_token_id
        self.pad_id = pad_id

    def identity(self) -> object:
        tokenizer = self.tokenizer
        rules = ""
        if tokenizer.is_fast:
            # The backend remembers the last call's truncation, which is no part of what it is.
            tokenizer.backend_tokenizer.no_truncation()
            rules = tokenizer.backend_tokenizer.to_str()
        rules = rules or repr(sorted(tokenizer.get_vocab().items()))
        hashed = hashlib.sha256(rules.encode()).hexdigest()
        return [type(tokenizer).__name__, hashed, tokenizer.chat_template, tokenizer.special_tokens_map]

    def encode(self, examples: list[Example], special: bool, limit: int | None = None) -> list[Encoded]:
        masked = examples[0].counted is not None
        if masked and not self.tokenizer.is_fast:
            raise BadRecord("this tokenizer cannot say where its tokens lie. Set data.train_on: all")
        output = self.tokenizer(
            [example.text for example in examples],
            add_special_tokens=special,
            truncation=limit is not None,
            max_length=limit,
            return_offsets_mapping=masked,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        encoded = []
        for row, (example, ids) in enumerate(zip(examples, output["input_ids"], strict=True)):
            kept = self._unrepeated(ids) if special else slice(None)
            counted = (
                _overlapping(output["offset_mapping"][row][kept], example.counted or []) if masked else None
            )
            encoded.append(Encoded(np.array(ids[kept], np.int64), counted))
        return encoded

    def shortened(self, text: str, limit: int | None) -> str:
        """A tokenizer takes about 250 bytes for each character, even of the part that it cuts away."""
        size = max(END_CHARACTERS, 8 * (limit or 0))
        while limit is not None and 4 * size < len(text):
            ends = [Example(text[:size]), Example(text[-size:])]
            if all(len(end.tokens) > limit + SEAM_TOKENS for end in self.encode(ends, special=False)):
                return text[:size] + text[-size:]
            size *= 4
        return text

    def without_space_after_end(self, text: str) -> str:
        end = self.tokenizer.eos_token
        return text.rstrip() if end and text.rstrip().endswith(end) else text

    def line_ends(self) -> list[int]:
        breaks = [token for piece, token in self.tokenizer.get_vocab().items() if _LINE_BREAK.search(piece)]
        return sorted({*breaks, *self.tokenizer.all_special_ids})

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def _markers(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer adds before a text, and after it."""
        bare, whole = (self.tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
        at = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), None)
        return ([], []) if at is None or not bare else (whole[:at], whole[at + len(bare) :])

    def _unrepeated(self, ids: list[int]) -> slice:
        """All but the added markers that the text has already, as one from a chat template does."""
        before, after = self._markers
        start = len(before) if ids[: 2 * len(before)] == before * 2 else 0
        return slice(start, -len(after) if after and ids[-2 * len(after) :] == after * 2 else None)


def _overlapping(offsets: list[Span], spans: list[Span]) -> np.ndarray:
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    counted = np.zeros(len(starts), bool)
    for start, end in spans:
        counted |= (ends > start) & (starts < end)
    return counted
