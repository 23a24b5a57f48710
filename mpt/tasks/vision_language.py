"""Conversations with pictures, through the model's own processor. The loss is that of `causal-lm`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from mpt.data.images.conversations import ConversationSource, PictureEncoding
from mpt.data.images.decoding import open_image
from mpt.data.images.processor import Processor, first_tokens
from mpt.data.pretrained import Pretrained
from mpt.data.record_set import RecordSet
from mpt.data.records.conversations import read_conversation
from mpt.data.records.kinds import BadRecord
from mpt.data.records.pictures import as_pictures, take_pictures, with_pictures
from mpt.data.source import Source
from mpt.data.text.tokenizing import tally_notes
from mpt.fastpath.check import FALLBACKS
from mpt.fastpath.path import Optimization
from mpt.models.spec import BuiltModel, Head, ModelSpec
from mpt.runs.events import Note
from mpt.tasks.causal_lm import CausalLM
from mpt.tasks.generation import generate
from mpt.tasks.prediction import Prediction, Sampling
from mpt.tasks.task import LONGEST_RECORD

DEFAULT_LENGTH = 8192  # a processor may make thousands of tokens of one picture


class VisionLanguage(CausalLM):
    name = "vision-language"
    pipeline_tag = "image-text-to-text"
    takes = "records of messages, with image parts or with images"
    head = Head("AutoModelForImageTextToText", "CAUSAL_LM")
    own_keys = ("data.processor_args",)

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        return load + (
            "processor = transformers.AutoProcessor.from_pretrained(path)\n"
            'picture = input("The path of a picture: ")\n'
            'parts = [{"type": "image", "path": picture}, {"type": "text", "text": "What is this?"}]\n'
            "inputs = processor.apply_chat_template(\n"
            '    [{"role": "user", "content": parts}],\n'
            '    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",\n'
            ")\n"
            "tokens = model.generate(**inputs, max_new_tokens=64)[0, inputs.input_ids.shape[1] :]\n"
            "print(processor.decode(tokens, skip_special_tokens=True))\n"
        )

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        return None if pretrained is not None and pretrained.takes_pictures else "a vision-language model"

    @classmethod
    def claims(cls, records: RecordSet | None) -> bool:
        return records is not None and records.has_pictures

    @cached_property
    def processor(self) -> Processor:
        assert self.pretrained is not None
        return Processor(self.pretrained, self.config.data.processor_args or {})

    @cached_property
    def _positions(self) -> int | None:
        assert self.pretrained is not None
        return getattr(self.pretrained.config.get_text_config(), "max_position_embeddings", None)

    def length_limit(self, pack: bool = False) -> int:
        if self.max_length is None and self.config.data.max_length is None:
            self.max_length = min(LONGEST_RECORD, self._positions or LONGEST_RECORD)
        return super().length_limit(pack)

    def encode(self, records: RecordSet) -> Source:
        assert self.pretrained is not None
        processor, limit = self.processor, self.length_limit()
        if records.kind != "messages":
            self.skips_blocks = True
            return super().encode(records)
        if records.pack:
            raise records.refuse("conversations with pictures cannot be packed. Remove `pack`")
        encoding = PictureEncoding(self.encoder, "messages", limit, self.config.data.train_on, processor)
        source = ConversationSource(records, encoding)
        self.notes += tally_notes(source.entry.summary, records, limit)
        self.skips_blocks |= not np.all(source.picture_pixels)
        self.trained_on, self._has_chats = self.trained_on or "messages", True
        return source

    def adapt(self, built: BuiltModel) -> None:
        built.assets += [self.processor.own.image_processor, self.processor.own]

    def prepare(self, model: nn.Module, check: bool = True) -> list[Note]:
        notes = super().prepare(model, check)
        if path := self.fast_path:  # the model places its pictures by row
            path.use(path.optimizations - {Optimization.JOINED, Optimization.SHARED_PREFIXES})
        return [note for note in notes if not note.message.startswith(FALLBACKS[Optimization.JOINED])]

    def sample_costs(self, source: Source, indices: np.ndarray, shared_prefixes: bool) -> np.ndarray:
        costs = source.lengths_of(indices).astype(np.float64)
        return (
            costs
            if source.picture_pixels is None
            else costs + self._pixel_cost * source.picture_pixels[indices]
        )

    @cached_property
    def _pixel_cost(self) -> float:
        """The vision tower's work on a pixel, in tokens. Only configs are read, so that all workers agree."""
        assert self.pretrained is not None
        text, tower = self.pretrained.config.get_text_config(), self.pretrained.config.vision_config
        side, frames = _setting(tower, "patch_size"), _setting(tower, "temporal_patch_size") or 1
        if not side or not _layer_weights(text):
            return 0.0
        # Under LoRA a token takes two passes' arithmetic, and a patch in the frozen tower takes one.
        passes = 0.5 if self.config.model.lora else 1.0
        return passes * _layer_weights(tower) / _layer_weights(text) / (side * side * frames)

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        return [self._answer(model, self._prompt(record), sampling) for record in records]

    def predict_batch(self, model: nn.Module, batch: Any, sampling: Sampling) -> list[Prediction]:
        raise BadRecord("to predict with pictures, give a file of records, not a Dataset")

    def prompts_of(self, batch: Mapping[str, Tensor]) -> list[tuple[list[int], list[int]]]:
        """A prompt must hold all the pictures of its sample."""
        rows = zip(super().prompts_of(batch), batch["input_ids"].numpy(), strict=True)
        return [pair for pair, row in rows if not self.processor.is_picture(row[len(pair[0]) :]).any()]

    def pictures_of(self, batch: Mapping[str, Tensor], length: int) -> dict[str, Tensor]:
        given = ("input_ids", "attention_mask", "labels")
        return {name: value for name, value in first_tokens(batch, length).items() if name not in given}

    def _prompt(self, record: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the model's input for a record. A bare prompt or text is the user's turn."""
        given = next((record[name] for name in ("messages", "prompt", "text") if name in record), None)
        if not isinstance(given, str | list):
            raise BadRecord("a vision-language model needs messages, or a prompt, to answer")
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        listed = as_pictures(record.get("images") or record.get("image") or [])
        messages, pictures = take_pictures(with_pictures(turns, listed))
        processor = self.processor  # which settles the chat template
        text = self.encoder.chat.prompt(read_conversation(messages, record).without_last_answer())
        processor.check_places(text, len(pictures))
        images = [open_image(each, "an image" if isinstance(each, bytes) else str(each)) for each in pictures]
        return processor(text, images)

    def _answer(self, model: nn.Module, inputs: dict[str, Tensor], sampling: Sampling) -> Prediction:
        tokens = inputs["input_ids"][0].tolist()
        if self._positions and len(tokens) >= self._positions:
            raise BadRecord(
                f"with its pictures the prompt has {len(tokens):,} tokens, and the model takes "
                f"{self._positions:,} at most. Give fewer pictures or less text"
            )
        pictures = [self.pictures_of(inputs, len(tokens))]
        return generate(model, self.processor.own.tokenizer, [tokens], sampling, True, pictures)[0]


def _layer_weights(settings: Any) -> int:
    """Return a number that is in proportion to the weights of a transformer's layers."""
    width = _setting(settings, "embed_dim", "hidden_size")
    return width * width * _setting(settings, "depth", "num_hidden_layers")


def _setting(settings: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(settings, name, None), int)), 0)
