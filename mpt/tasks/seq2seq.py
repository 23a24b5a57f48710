"""Sequence to sequence: an encoder-decoder model, such as T5 or BART, on prompts with completions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt.data.batches import IGNORE, outline
from mpt.data.pretrained import Pretrained
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import BadRecord, Example
from mpt.data.records.layouts import PLAIN_ALPACA
from mpt.data.source import Source
from mpt.data.text.column_source import ColumnSource
from mpt.data.text.encoders import Encoded, TokenizerEncoder
from mpt.data.text.tokenizing import RecordEncoding, Sample
from mpt.errors import InputError
from mpt.models.spec import Head, ModelSpec
from mpt.tasks.generation import generate
from mpt.tasks.prediction import Prediction, Sampling, encode_inputs
from mpt.tasks.task import Task, perplexity, split_labels

EXACT = "mpt.exact"  # among the sums: (completions with every token right, completions)


class Seq2SeqEncoding(RecordEncoding):
    encoder: TokenizerEncoder

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        return [Example(fields["prompt"]), Example(fields["completion"])]

    def encode(self, examples: list[Example], limit: int | None = None) -> list[Encoded]:
        prompts = self.encoder.encode(examples[::2], special=True, limit=limit)
        # Translation models have other rules, or another vocabulary, for the target's language.
        targets = self.encoder.tokenizer(
            text_target=[example.text for example in examples[1::2]],
            truncation=limit is not None,
            max_length=limit,
            verbose=False,
        )["input_ids"]
        pairs = zip(prompts, targets, strict=True)
        return [part for prompt, ids in pairs for part in (prompt, Encoded(np.array(ids, np.int64), None))]

    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        if self.limit is not None and any(len(part.tokens) > self.limit for part in encoded):
            return Sample(self.encode(examples, self.limit), "truncated")
        unknown = self.encoder.tokenizer.unk_token_id
        unwritable = unknown not in (None, self.encoder.end_id) and unknown in encoded[1].tokens
        return Sample(encoded, "unwritable" if unwritable else None)


class Seq2SeqSource(ColumnSource):
    """Batches as transformers takes them: the prompt's tokens, and the completion's as `labels`."""

    def fetch(self, indices: np.ndarray, epoch: int) -> dict[str, Any]:
        batch = super().fetch(indices, epoch)
        return batch["prompt"] | {"labels": batch["completion"]["labels"]}


class Seq2Seq(Task):
    name = "seq2seq"
    pipeline_tag = "text-generation"
    kinds = ("completion",)
    takes = "records of prompt and completion"
    input_field = "prompt"
    head = Head("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM")

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        return load + (
            "tokenizer = transformers.AutoTokenizer.from_pretrained(path)\n"
            'inputs = tokenizer("Your text", truncation=True, return_tensors="pt")\n'
            "tokens = model.generate(**inputs, max_new_tokens=64)[0]\n"
            "print(tokenizer.decode(tokens, skip_special_tokens=True))\n"
        )

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        suits = pretrained is not None and pretrained.loads_as(cls.head.auto_class)
        return None if suits and pretrained and pretrained.is_encoder_decoder else "an encoder-decoder model"

    def encode(self, records: RecordSet) -> Source:
        self.require(records)
        alpaca = records.shape.layout is PLAIN_ALPACA
        self.trained_on = self.trained_on or ("instructions" if alpaca else "completion")
        assert isinstance(self.encoder, TokenizerEncoder)
        encoding = Seq2SeqEncoding(self.encoder, records.kind, self.length_limit())
        store = self.tokenize(records, encoding, sequences=2)
        return Seq2SeqSource(store, ("prompt", "completion"), self.encoder.pad_id)

    def forward(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, labels = split_labels(batch)
        if labels is None:
            raise InputError(f"seq2seq needs `labels` in each batch, but a batch is {outline(batch)}.")
        # Given labels, the model shifts them itself, but also computes a loss that is of no use here.
        if (shift := getattr(model, "prepare_decoder_input_ids_from_labels", None)) is None:
            inputs["labels"] = labels
        elif "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = shift(labels=labels)
        return model(**inputs, use_cache=False).logits, labels

    def scores(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        # Greedy decoding writes a completion exactly when each of its tokens is the likeliest one.
        exact = ((output.argmax(-1) == target) | (target == IGNORE)).all(1)
        return {EXACT: torch.stack([exact.sum(), torch.ones_like(exact).sum()])}

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        found = perplexity(self.criterion, means)
        return found | {"exact_match": float(sums[EXACT][0] / sums[EXACT][1])} if EXACT in sums else found

    def prompts_of(self, batch: Mapping[str, Tensor]) -> list[tuple[list[int], list[int]]]:
        masks = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
        rows = zip(batch["input_ids"], masks, batch["labels"], strict=True)
        return [
            (tokens[mask != 0].tolist(), labels[labels != IGNORE].tolist()) for tokens, mask, labels in rows
        ]

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        assert self.pretrained is not None
        texts = [record.get("prompt", record.get("text")) for record in records]
        if not all(isinstance(text, str) for text in texts):
            raise BadRecord("seq2seq needs a prompt. Name its field, as in --field prompt=question")
        prompts, cuts = encode_inputs(self.encoder, texts, self.length_limit())
        written = generate(
            model, self.pretrained.tokenizer, [prompt.tolist() for prompt in prompts], sampling
        )
        return [prediction | cut for prediction, cut in zip(written, cuts, strict=True)]
