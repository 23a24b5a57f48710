"""Text embeddings: each anchor learns to lie nearer its positive than any other text of the whole batch."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mpt.data.batches import outline
from mpt.data.pretrained import Pretrained
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import BadRecord, Example
from mpt.data.source import Source
from mpt.data.text.column_source import ColumnSource
from mpt.data.text.encoders import Encoded
from mpt.data.text.tokenizing import RecordEncoding, Sample
from mpt.errors import InputError
from mpt.models.pooling import Pooling
from mpt.models.spec import BuiltModel, Head
from mpt.runs.events import Note
from mpt.tasks.causal_lm import CausalLM
from mpt.tasks.output import LossOutput
from mpt.tasks.prediction import Prediction, Sampling, device_of, encode_inputs
from mpt.tasks.task import Task

SCALE = 20.0  # of the cosine similarities
RANKED_AT_ONCE = 1024  # anchors
SAME_TEXT = 1e-5  # candidates whose similarity to a positive is within this of 1 are that positive again


@dataclasses.dataclass(frozen=True)
class PairEncoding(RecordEncoding):
    columns: tuple[str, ...]
    lower_case: bool

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        if ("negative" in fields) != ("negative" in self.columns):
            raise BadRecord(
                'either every record has a "negative" or none has, and this one is unlike the first'
            )
        return [Example(fields[name].lower() if self.lower_case else fields[name]) for name in self.columns]

    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        if self.limit is not None and any(len(part.tokens) > self.limit for part in encoded):
            return Sample(self.encoder.encode(examples, special=True, limit=self.limit), "truncated")
        return Sample(encoded) if all(len(part.tokens) for part in encoded) else Sample([], "empty")


class Embedding(Task):
    name = "embedding"
    kinds = ("pairs",)
    takes = "records of anchor and positive"
    input_field = "text"
    head = Head("AutoModel", "FEATURE_EXTRACTION", new=True)
    own_loss = whole_batch = True

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        kinds = ("AutoModelForMaskedLM", "AutoModelForCausalLM")
        suits = pretrained and not pretrained.is_encoder_decoder and any(map(pretrained.loads_as, kinds))
        return None if suits else "a text encoder"

    @cached_property
    def pooling(self) -> Pooling:
        assert self.pretrained is not None
        if (pooling := Pooling.read(self.pretrained)) is None:
            mode = "mean" if CausalLM.refusal(self.pretrained) else "lasttoken"
            pooling = Pooling(mode, normalize=False, width=self.pretrained.config.hidden_size)
            message = f"{self.pretrained.name} names no pooling, so its vectors are made by {mode} pooling."
            self.notes.append(Note(severity="info", code="pooling", message=message))
        elif prompt := (pooling.prompts or {}).get("default_prompt_name"):
            message = (
                f'For this model, sentence-transformers puts the prompt "{prompt}" before each text. '
                "mpt does not, so write it into the records. The export has no default prompt."
            )
            self.notes.append(Note(severity="warning", code="default-prompt", message=message))
            pooling = dataclasses.replace(
                pooling, prompts={**(pooling.prompts or {}), "default_prompt_name": None}
            )
        return pooling

    def length_limit(self, pack: bool = False) -> int:
        if self.max_length is None and self.config.data.max_length is None:
            self.max_length = self.pooling.max_length
        return super().length_limit()

    def encode(self, records: RecordSet) -> Source:
        self.require(records)
        first, _ = next(records.read(records.kind))
        columns = tuple(name for name in ("anchor", "positive", "negative") if name in first)
        encoding = PairEncoding(
            self.encoder, records.kind, self.length_limit(), columns, self.pooling.lower_case
        )
        return ColumnSource(self.tokenize(records, encoding, len(columns)), columns, self.encoder.pad_id)

    def adapt(self, built: BuiltModel) -> None:
        built.assets.append(dataclasses.replace(self.pooling, max_length=self.length_limit()))

    def features(self, model: nn.Module, batch: Any) -> tuple[Tensor, ...]:
        """The vectors of the anchors, of the positives and of any negatives."""
        if not isinstance(batch, Mapping) or "anchor" not in batch:
            raise InputError(f"embedding reads a file of {self.takes}, but a batch is {outline(batch)}.")
        return tuple(
            self._embed(model, texts["input_ids"], texts["attention_mask"]) for texts in batch.values()
        )

    def batch_loss(self, model: nn.Module, *features: Tensor) -> LossOutput:
        """Cross-entropy over each anchor's similarities, known as the multiple negatives ranking loss."""
        anchors, *candidates = features
        with torch.autocast(anchors.device.type, enabled=False):
            scores = SCALE * F.normalize(anchors.float()) @ F.normalize(torch.cat(candidates).float()).T
            return LossOutput(
                F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)), len(scores)
            )

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        features = [sums[name] for name in sorted(sums) if name.startswith("mpt.features.")]
        return retrieval_metrics(*features) if features else {}

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        texts = [record.get("text", record.get("anchor")) for record in records]
        if not all(isinstance(text, str) for text in texts):
            raise BadRecord("an embedding needs a text or an anchor. Name its field, as in --field text=body")
        texts = [text.lower() for text in texts] if self.pooling.lower_case else texts
        rows, cuts = encode_inputs(self.encoder, texts, self.length_limit())
        tokens = pad_sequence(rows, True, self.encoder.pad_id).to(device_of(model))
        mask = pad_sequence([torch.ones_like(row) for row in rows], True).to(tokens.device)
        vectors = self._embed(model, tokens, mask).tolist()
        return [{"prediction": vector} | cut for vector, cut in zip(vectors, cuts, strict=True)]

    def _embed(self, model: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.pooling(model(input_ids=tokens, attention_mask=mask).last_hidden_state, mask)


def retrieval_metrics(anchors: Tensor, *candidates: Tensor) -> dict[str, float]:
    """How well each anchor finds its own positive among all the positives and negatives."""
    anchors, texts = F.normalize(anchors.float()), F.normalize(torch.cat(candidates).float())
    ranks = []
    for some, positives in zip(
        anchors.split(RANKED_AT_ONCE), texts[: len(anchors)].split(RANKED_AT_ONCE), strict=True
    ):
        own = (some * positives).sum(1, keepdim=True)
        ahead = ~(some @ texts.T < own) & ~(positives @ texts.T > 1 - SAME_TEXT)
        ranks.append(1 + ahead.sum(1))
    rank = torch.cat(ranks).double()
    return {"recall_at_1": float((rank == 1).double().mean()), "mrr": float((1 / rank).mean())}
