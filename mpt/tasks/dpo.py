"""Direct preference optimization (Rafailov et al., 2023), on prompts with a chosen and a rejected answer.

Unless the reference is the model with a new adapter off, a host's devices score all the data before the first
step. A full fine-tune is scored in fp32, before any sharding. Where the model does not fit on a GPU, its
blocks go there one at a time, and where that fails too, the worker scores on the CPU and warns.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.config.model import Dpo
from mpt.data.batches import outline, to_device
from mpt.data.pretrained import Pretrained
from mpt.data.record_set import RecordSet
from mpt.data.records.conversations import read_conversation
from mpt.data.records.kinds import BadRecord, Example
from mpt.data.source import Source
from mpt.data.text.column_source import ColumnSource
from mpt.data.text.encoders import Encoded, TokenizerEncoder
from mpt.data.text.tokenizing import RecordEncoding, Sample
from mpt.devices.local import device_for
from mpt.errors import InputError
from mpt.fastpath.path import FastPath
from mpt.models.quantize import marked_layers, quantization_of, quantized_for_now
from mpt.models.spec import CAUSAL_LM, BuiltModel, ModelSpec
from mpt.models.stages import StageDone
from mpt.precision.placement import placed_in_fp32
from mpt.tasks.causal_lm import CausalLM
from mpt.tasks.continuation import continue_records, split_last_answers
from mpt.tasks.output import LossOutput
from mpt.tasks.prediction import Prediction, Sampling
from mpt.tasks.reference_cache import cached_rows, weight_sums
from mpt.tasks.task import Task

ANSWERS = ("chosen", "rejected")
PASS_TOKENS = 1024  # in one pass of the reference model


@dataclass(frozen=True)
class PreferenceEncoding(RecordEncoding):
    encoder: TokenizerEncoder
    chats: bool

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        prompt = fields["prompt"]
        if isinstance(prompt, list) != self.chats:
            raise BadRecord("one record holds messages and another plain text. Give all of them in one form")
        if not self.chats:
            end = self.encoder.tokenizer.eos_token or ""
            return [Example(prompt), *(Example(prompt + fields[a].removesuffix(end) + end) for a in ANSWERS)]
        chat = self.encoder.chat
        asked, examples = read_conversation(prompt, fields), []
        for answer in ANSWERS:
            whole = read_conversation(prompt + fields[answer], fields)
            # The prompt never counts, whatever its weights.
            weights = [message.pop("weight", 1) for message in whole.messages]
            if 0 in weights[len(prompt) :]:
                raise BadRecord(
                    f'"{answer}" has a turn of weight 0, but dpo compares whole answers. Remove it'
                )
            written = chat.render(whole, answers_only=False)
            examples.append(Example(written.text, remarks=written.remarks))
        return [Example(chat.prompt(asked)), *examples]

    def encode(self, examples: list[Example]) -> list[Encoded]:
        return self.encoder.encode(examples, special=not self.chats)

    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        """An answer is all that follows the tokens that the prompt alone has in common with both."""
        prompt, *wholes = (part.tokens for part in encoded)
        start = max(1, min(_shared_length(prompt, whole) for whole in wholes))
        truncated = self.limit is not None and max(map(len, wholes)) > self.limit
        wholes = [whole[: self.limit] for whole in wholes]
        if np.array_equal(wholes[0], wholes[1]):
            return Sample([], "cut-away" if truncated else "same-answers")
        sequences = [Encoded(whole, np.arange(len(whole)) >= start) for whole in wholes]
        return Sample(sequences, "truncated" if truncated else None)


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


class PreferenceSource(ColumnSource):
    """Tensors of (pairs, 2, tokens), and the reference's log-probabilities where they are cached."""

    reference: np.ndarray | None = None

    def fetch(self, indices: np.ndarray, epoch: int) -> dict[str, Any]:
        batch = self.fetch_stacked(indices)
        if self.reference is not None:
            batch["reference"] = torch.from_numpy(self.reference[indices])
        return batch


class DPO(Task):
    name = "dpo"
    pipeline_tag = "text-generation"
    kinds = ("preference",)
    takes = "records of prompt, chosen and rejected"
    input_field = "prompt"
    head = CAUSAL_LM
    own_keys = ("model.dpo",)
    own_loss = True

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        return CausalLM.snippet(spec, load)

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        return "a causal language model" if pretrained is None else CausalLM.refusal(pretrained)

    @functools.cached_property
    def _sources(self) -> list[PreferenceSource]:
        return []

    @property
    def takes_fast_path(self) -> bool:
        return self.config.step is None

    @property
    def _base_is_reference(self) -> bool:
        """An adapter that starts from zero leaves the starting model at hand. With `args` it may not."""
        assert self.pretrained is not None
        settings = self.config.model
        is_plain = settings.lora is not None and not settings.lora.args
        return is_plain and settings.init_from is None and self.pretrained.adapter is None

    @property
    def needs_starting_model(self) -> bool:
        return not self._base_is_reference and any(s.digest() not in self.precomputed for s in self._sources)

    def encode(self, records: RecordSet) -> Source:
        self.require(records)
        chats = isinstance(next(records.read(records.kind))[0]["prompt"], list)
        self.trained_on = self.trained_on or ("messages" if chats else "completion")
        assert isinstance(self.encoder, TokenizerEncoder)
        encoding = PreferenceEncoding(self.encoder, records.kind, self.length_limit(), chats)
        source = PreferenceSource(self.tokenize(records, encoding, sequences=2), ANSWERS, self.encoder.pad_id)
        self._sources.append(source)
        return source

    def adapt(self, built: BuiltModel) -> None:
        """Turn the base model's dropout off, since its noise would count as reward."""
        for name, module in built.module.named_modules():
            if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            for rate in ("dropout", "attention_dropout", "activation_dropout", "hidden_dropout", "layerdrop"):
                if isinstance(getattr(module, rate, None), float):
                    setattr(module, rate, 0.0)

    def precompute(self, start: Callable[[], nn.Module], device: torch.device) -> None:
        if self._base_is_reference:
            return
        if self.needs_starting_model:
            self._score_with_reference(start(), device)
        for source in self._sources:
            source.reference = self.precomputed[source.digest()].numpy()

    def _score_with_reference(self, model: Any, device: torch.device) -> None:
        sums, quantized = weight_sums(model), self.config.train.quantize_reference
        # Where an adapter's B is zero, its A counts for nothing, and a resume has only the trained one.
        start = torch.tensor([sums[name] for name in sorted(sums) if ".lora_A." not in name])
        known = self.precomputed.setdefault("start", start)
        if known.shape != start.shape or not torch.allclose(known, start, rtol=1e-5):
            raise InputError(
                "The weights that this run started from have changed. They are its reference, and it has no "
                "scores of this data. Restore what model.hf and model.init_from name, or use the run's data."
            )
        settings = {k: v for k, v in model.config.to_dict().items() if k not in ("_name_or_path", "dtype")}
        marks = [sums, settings, quantized and quantization_of(model), list(marked_layers(model))]
        if adapter := getattr(model, "active_peft_config", None):
            marks += [adapter.lora_alpha, adapter.use_rslora, adapter.alpha_pattern]
        with _scoring_on(model, device, quantized) as score:
            for source in self._sources:
                if (digest := source.digest()) not in self.precomputed:
                    compute, title = (
                        functools.partial(_reference_rows, score, source),
                        "Scoring with the reference",
                    )
                    rows = cached_rows([marks, digest], source.size or 0, compute, title)
                    self.precomputed[digest] = torch.from_numpy(rows)

    def loss(self, model: Any, batch: Any, samples: int, score: bool) -> LossOutput:
        if not isinstance(batch, Mapping) or getattr(batch.get("labels"), "ndim", 0) != 3:
            raise InputError(f"dpo reads a file of {self.takes}, but a batch is {outline(batch)}.")
        path, reference = self.fast_path or FastPath(model), batch.get("reference")
        if self._base_is_reference:
            # On any stage of a pipeline but the last, this call ends early, and the next must still run.
            with torch.no_grad(), _without_adapter(path.model), contextlib.suppress(StageDone):
                reference = _log_probabilities(path, batch)
        policy = _log_probabilities(path, batch)
        # Only a model that is not being trained, as in `mpt check`, goes without `precompute`.
        reference = policy.detach() if reference is None else reference
        rewards = (self.config.model.dpo or Dpo()).beta * (policy - reference)
        margins = rewards[:, 0] - rewards[:, 1]
        scalars: dict[str, Tensor | float] = {
            "reward_accuracy": (margins > 0).float().mean(),
            "reward_margin": margins.detach().mean(),
        }
        return LossOutput(-F.logsigmoid(margins).mean(), samples, scalars)

    def prompts_of(self, batch: Mapping[str, Tensor]) -> list[tuple[list[int], list[int]]]:
        chosen = {name: batch[name][:, 0] for name in ("input_ids", "attention_mask")}
        return split_last_answers(chosen, batch["labels"][:, 0])

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        return continue_records(self, model, records, sampling)


def _log_probabilities(path: FastPath, batch: Mapping[str, Tensor]) -> Tensor:
    """Of each pair's chosen and rejected answer, in fp32."""
    rows = {name: batch[name].flatten(0, 1) for name in ("input_ids", "attention_mask", "labels")}
    return -path.token_losses(rows).per_sample().view(-1, 2)


Scorer = Callable[[Mapping[str, Tensor]], Tensor]


def _reference_rows(score: Scorer, source: PreferenceSource, indices: np.ndarray) -> np.ndarray:
    assert source.lengths is not None
    pairs = max(1, PASS_TOKENS // int(source.lengths[indices].max()))
    parts = (source.fetch(indices[at : at + pairs], 0) for at in range(0, len(indices), pairs))
    return torch.cat([score(part) for part in parts]).numpy()


@contextlib.contextmanager
def _scoring_on(model: nn.Module, device: torch.device, quantized: bool) -> Iterator[Scorer]:
    """The first call moves the model. What does not fit runs a block at a time, or else on the CPU."""
    cpu, placement, is_placed = torch.device("cpu"), contextlib.ExitStack(), False
    ways = [(device, False), (device, True), (cpu, True)] if device != cpu else [(cpu, True)]
    modes = {module: module.training for module in model.modules()}

    def score(batch: Mapping[str, Tensor]) -> Tensor:
        nonlocal is_placed
        try:
            if not is_placed:
                if quantized:
                    placement.enter_context(quantized_for_now(model, ways[0][0]))
                placement.enter_context(placed_in_fp32(model, *ways[0]))
                is_placed = True
            return _log_probabilities(FastPath(model), to_device(batch, ways[0][0])).cpu()
        except torch.OutOfMemoryError:
            if len(ways) == 1:
                raise
        placement.close()
        is_placed = False
        del ways[0]
        if len(ways) == 1:
            warnings.warn(
                f"DPO's reference model ran out of memory on {device}, so it scores the data on the CPU. "
                "That is slow. A smaller data.max_length, or model.lora, may avoid it.",
                stacklevel=1,
            )
        return score(batch)

    try:
        with torch.no_grad(), placement:
            model.eval()
            yield score
    finally:
        device_for(device).release_memory()
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def _without_adapter(model: Any) -> Iterator[None]:
    """peft makes every adapter trainable on the way out, those in model.freeze too."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    try:
        with model.disable_adapter():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad = False
