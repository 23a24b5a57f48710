"""Next-token prediction, on text, on prompts with completions and on conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.data.batches import IGNORE, to_device
from mpt.data.pretrained import Pretrained
from mpt.data.readers.text import TextReader
from mpt.data.record_set import RecordSet
from mpt.data.records.conversations import read_conversation
from mpt.data.records.kinds import BadRecord, Example
from mpt.data.records.layouts import PLAIN_ALPACA
from mpt.data.source import Source
from mpt.data.text.encoders import Encoded
from mpt.data.text.packing import PackedSource
from mpt.data.text.token_source import TokenSource
from mpt.data.text.tokenizing import RecordEncoding, Sample, within_limit
from mpt.fastpath.cost import sample_costs
from mpt.fastpath.path import Optimization
from mpt.fastpath.rows import padded, split_samples
from mpt.models.spec import CAUSAL_LM, ModelSpec
from mpt.models.stop_tokens import new_stop_token
from mpt.runs.events import Note
from mpt.tasks.continuation import continue_records, continue_tokens, split_last_answers
from mpt.tasks.criterion import ACCURACY
from mpt.tasks.output import LossOutput
from mpt.tasks.own_terms import losses_differ
from mpt.tasks.prediction import Prediction, Sampling, device_of
from mpt.tasks.task import DEFAULT_LENGTH, Task, perplexity, split_labels

OPENING_TOKENS = 24


@dataclass(frozen=True)
class CausalEncoding(RecordEncoding):
    train_on: str
    label_field: str | None = None  # set where a label would have made the task another

    def check(self, record: dict[str, Any]) -> None:
        if self.label_field in record:
            raise BadRecord("this record has a label, and the first has none. Add it, or set model.task")

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        if self.kind == "messages":
            conversation = read_conversation(fields["messages"], fields)
            chat = self.encoder.chat.render(conversation, answers_only=self.train_on != "all")
            return [Example(chat.text, chat.counted, remarks=chat.remarks)]
        if self.kind == "completion":
            text = fields["prompt"] + fields["completion"] if fields["completion"].strip() else ""
            example = Example(
                self.encoder.without_space_after_end(text), [(len(fields["prompt"]), len(text))]
            )
        else:
            example = Example(self.encoder.without_space_after_end(fields["text"]))
        return [Example(example.text) if self.train_on == "all" else example]

    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        return within_limit(encoded[0] if self.kind == "messages" else self._closed(*encoded[0]), self.limit)

    def _closed(self, tokens: np.ndarray, counted: np.ndarray | None) -> Encoded:
        """With the end-of-text token, counted, so that the model learns to stop."""
        if (end := self.encoder.end_id) is None:
            return Encoded(tokens, counted)
        if len(tokens) and tokens[-1] == end:
            tokens, counted = tokens[:-1], None if counted is None else counted[:-1]
        return Encoded(np.append(tokens, end), None if counted is None else np.append(counted, True))


@dataclass(frozen=True)
class TokenizedEncoding(CausalEncoding):
    """Takes records that are already tokens as they are. An example spells out their ids."""

    def check(self, record: dict[str, Any]) -> None:
        if "label" in record:
            raise BadRecord('a classifier needs the text of this record, and not its input_ids. Add "text"')

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        ids, words = fields["input_ids"], self.encoder.vocabulary
        if (wrong := next((each for each in ids if not 0 <= each < words), None)) is not None:
            raise BadRecord(f"input_ids holds {wrong}, but the model's tokens are 0 to {words - 1}")
        places = [(at, at + 1) for at, counts in enumerate(fields["counted"]) if counts]
        return [Example(" ".join(map(str, ids)), [(0, len(ids))] if self.train_on == "all" else places)]

    def encode(self, examples: list[Example]) -> list[Encoded]:
        encoded = []
        for example in examples:
            tokens = np.array(example.text.split(), np.int64)
            encoded.append(Encoded(tokens, counted := np.zeros(len(tokens), bool)))
            for start, end in example.counted or ():
                counted[start:end] = True
        return encoded

    def _closed(self, tokens: np.ndarray, counted: np.ndarray | None) -> Encoded:
        return Encoded(tokens, counted)


class CausalLM(Task):
    name = "causal-lm"
    pipeline_tag = "text-generation"
    kinds = ("text", "completion", "messages", "tokens")
    takes = "text, or records of text, of prompt and completion, or of messages"
    input_field = "prompt"
    head = CAUSAL_LM
    _packs_apart = _has_chats = False
    _shifts_labels = True  # in its own loss, as nearly every model does. BART's decoder does not

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        inputs = 'inputs = tokenizer("Your prompt", return_tensors="pt")'
        if spec.trained_on == "messages":
            inputs = (
                'chat = [{"role": "user", "content": "Hello!"}]\n'
                "inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, "
                'return_tensors="pt")'
            )
        return load + (
            "tokenizer = transformers.AutoTokenizer.from_pretrained(path)\n"
            f"{inputs}\n"
            "tokens = model.generate(**inputs, max_new_tokens=64)[0, inputs.input_ids.shape[1] :]\n"
            "print(tokenizer.decode(tokens, skip_special_tokens=True))\n"
        )

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        """An encoder would load, see the very tokens it is to predict, and reach a loss of nothing."""
        if pretrained is None:
            return None
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

        config = pretrained.config
        masked = config.model_type in MASKED and not getattr(config, "is_decoder", False)
        suits = not masked and not pretrained.is_encoder_decoder and pretrained.loads_as(CAUSAL_LM.auto_class)
        return None if suits else "a causal language model"

    def encode(self, records: RecordSet) -> Source:
        model, length = self.config.model, self.length_limit(records.pack)
        apart, settings = records.source.pack == "apart", self.config.data
        if apart and (settings.collate or settings.val_collate):
            raise records.refuse(
                "`pack: apart` gives a sample several rows, so it cannot go with data.collate"
            )
        self._packs_apart |= apart
        guessed = records.kind == "text" and model.task == "auto" and model.name != "gpt"
        encoding = (TokenizedEncoding if records.kind == "tokens" else CausalEncoding)(
            self.encoder,
            "text" if records.kind == "labelled" else records.kind,
            None if records.pack else length,
            self.config.data.train_on,
            records.source.fields.label if guessed else None,
        )
        store = self.tokenize(records, encoding)
        if self.trained_on is None:
            self.trained_on = "instructions" if records.shape.layout is PLAIN_ALPACA else encoding.kind
        self._has_chats |= encoding.kind == "messages"
        pad_id, named = self.encoder.pad_id, self.pretrained is not None
        if not records.pack:
            return TokenSource(store, pad_id, named)
        line_ends = self.encoder.line_ends() if isinstance(records.reader, TextReader) else None
        window = settings.max_length or min(length, DEFAULT_LENGTH)
        return PackedSource(store, pad_id, named, window, apart, line_ends)

    def model_spec(self, sources: Sequence[Source]) -> ModelSpec:
        stop = new_stop_token(self.pretrained) if self.pretrained and self._has_chats else None
        return replace(super().model_spec(sources), new_stop_token=stop)

    @property
    def takes_fast_path(self) -> bool:
        own_loss = self.config.step is not None or self.criterion.loss != "cross_entropy"
        return self.pretrained is not None and not own_loss

    def prepare(self, model: nn.Module, check: bool = True) -> list[Note]:
        if self.pretrained is None or self.config.step is not None:
            return super().prepare(model, check)
        settings = self.pretrained.config.get_text_config()
        if self.takes_fast_path:
            return [*super().prepare(model, check), *self._padded_rows_notes()]
        message = "Your `loss` gets all the logits, so samples run in padded groups of like length."
        if getattr(settings, "output_router_logits", False):
            message += " The experts' load-balancing loss is not added to it; a `step` can do that."
        return [Note(severity="info", code="fast-path-fallback", message=message), *self._padded_rows_notes()]

    def _padded_rows_notes(self) -> list[Note]:
        if not self._packs_apart or (self.fast_path and Optimization.JOINED in self.fast_path.optimizations):
            return []
        message = (
            "This job's samples are not joined, so under `pack: apart` each record is padded to the longest "
            "of its pass. That can take many times train.micro_batch_tokens. Set `pack: false`."
        )
        return [Note(severity="warning", code="padded-records", message=message)]

    def loss(self, model: nn.Module, batch: Any, samples: int, score: bool) -> LossOutput:
        if self.fast_path is None:
            return super().loss(model, batch, samples, score)
        split_labels(batch)  # refuses a batch of another form
        found = self.fast_path.token_losses(batch, predict=score)
        counted = len(found.losses)
        output = LossOutput(found.losses.sum() / max(counted, 1), counted)
        if score:
            output.sums[ACCURACY] = found.accuracy_counts()
        elif found.auxiliary is not None:  # in training only, so that perplexity keeps its meaning
            output.loss = output.loss + self.fast_path.auxiliary_coefficient * found.auxiliary
            output.scalars["aux_loss"] = found.auxiliary.detach()
        return output

    def _finds_own_terms(self, model: nn.Module) -> bool:
        if not super()._finds_own_terms(model):
            return False
        # The losses also differ if the model does not shift its labels. It then looks at the first one.
        batch = to_device(self.probe_batch(model), device_of(model))
        later = batch | {"labels": F.pad(batch["labels"][:, 1:], (1, 0), value=IGNORE)}
        self._shifts_labels = not losses_differ(
            model, lambda: model(**batch).loss, lambda: model(**later).loss
        )
        return self._shifts_labels or super()._finds_own_terms(model)

    def model_loss(self, model: nn.Module, batch: Any, samples: int) -> LossOutput:
        inputs, targets = _inputs_and_targets(batch)
        # The records of a packed row would see each other, so each gets a row of its own.
        if "position_ids" in batch and (records := split_samples(batch, trim=False)):
            rows = padded(records, targets.device)
            inputs, targets = rows.inputs, torch.full_like(rows.inputs["input_ids"], IGNORE)
            targets.view(-1)[rows.positions] = rows.targets
        labels = targets.roll(1, 1) if self._shifts_labels else targets
        return LossOutput(model(**inputs, labels=labels, use_cache=False).loss, (targets != IGNORE).sum())

    def sample_costs(self, source: Source, indices: np.ndarray, shared_prefixes: bool) -> np.ndarray:
        if self.pretrained is None or not self.takes_fast_path or not source.in_memory:
            return super().sample_costs(source, indices, shared_prefixes)
        batch = source.fetch(indices, 0)
        if len(batch["input_ids"]) != len(indices):  # `pack: apart` gives a sample several rows
            return super().sample_costs(source, indices, shared_prefixes)
        return sample_costs(batch, self.pretrained.config.get_text_config(), shared_prefixes)

    def forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        if self.pretrained is None:
            return super().forward(model, batch)
        inputs, targets = _inputs_and_targets(batch)
        return model(**inputs, use_cache=False).logits, targets

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        return continue_records(self, model, records, sampling)

    def predict_batch(self, model: nn.Module, batch: Any, sampling: Sampling) -> list[Prediction]:
        if self.pretrained is None:
            return super().predict_batch(model, batch, sampling)
        prompts = [prompt or whole for prompt, whole in split_last_answers(*split_labels(batch))]
        return continue_tokens(self, model, prompts, sampling)

    def prompts_of(self, batch: Mapping[str, Tensor]) -> list[tuple[list[int], list[int]]]:
        """A text in which every token counts has its opening as the prompt."""
        pairs = []
        for prompt, answer in split_last_answers(*split_labels(batch)):
            cut = 0 if len(prompt) > 1 else min(OPENING_TOKENS, len(answer) // 2)
            pairs.append((prompt + answer[:cut], answer[cut:]))
        return pairs

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        return perplexity(self.criterion, means)


def _inputs_and_targets(batch: Any) -> tuple[dict[str, Tensor], Tensor]:
    """Return the model's keyword arguments, and the token that each position is to predict."""
    inputs, labels = split_labels(batch)
    if labels is None:
        tokens, mask = inputs["input_ids"], inputs.get("attention_mask")
        labels = tokens if mask is None else tokens.masked_fill(mask == 0, IGNORE)
    # Shifting the labels, not the logits, spares a copy of the largest tensor of the pass.
    return inputs, F.pad(labels[:, 1:], (0, 1), value=IGNORE)
