"""Text embeddings: each anchor learns to lie nearer its positive than any other text of the whole batch."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mpt import cache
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
from mpt.models.spec import BuiltModel, Head, ModelSpec
from mpt.runs.events import Note
from mpt.tasks.causal_lm import CausalLM
from mpt.tasks.features import FEATURES
from mpt.tasks.labelled_texts import ScoredText, packed, unpacked
from mpt.tasks.output import LossOutput
from mpt.tasks.prediction import Prediction, Sampling, device_of, encode_inputs
from mpt.tasks.ranking import Candidates, cosent_loss, ranking_loss, retrieval_metrics, text_ids
from mpt.tasks.regression import correlations, number_of
from mpt.tasks.task import Task

NO_TEXT = Encoded(np.empty(0, np.int64), None)  # fills the columns that a record has no text for


def _texts_of(fields: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return a record's positives and its negatives."""
    negatives = fields.get("negatives") or ([fields["negative"]] if "negative" in fields else [])
    return fields.get("positives") or [fields["positive"]], negatives


def _columns(positives: int, negatives: int) -> tuple[str, ...]:
    """Return the names of a batch's columns: anchor, positive, positive_2, ..., negative, negative_2, ..."""
    counts = {"anchor": 1, "positive": positives, "negative": negatives}
    return tuple(f"{role}_{at + 1}" if at else role for role, count in counts.items() for at in range(count))


@dataclasses.dataclass(frozen=True)
class PairEncoding(RecordEncoding):
    positives: int  # the most that any record of the source has
    negatives: int
    pooling: Pooling

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        positives, negatives = _texts_of(fields)
        roles = {"anchor": [fields["anchor"]], "positive": positives, "negative": negatives}
        return [
            # A blank text stays blank, so that its record is left out.
            Example(text.strip() and self.pooling.prepared(text), label=role if role != "anchor" else None)
            for role, texts in roles.items()
            for text in texts
        ]

    def sample(self, examples: list[Example], encoded: list[Encoded]) -> Sample:
        if not all(len(part.tokens) for part in encoded):
            return Sample([], "empty")
        if cut := self.limit is not None and any(len(part.tokens) > self.limit for part in encoded):
            encoded = self.encoder.encode(examples, special=True, limit=self.limit)
        end = sum(example.label != "negative" for example in examples)
        kept = encoded[:end] + [NO_TEXT] * (1 + self.positives - end) + encoded[end:]
        kept += [NO_TEXT] * (1 + self.positives + self.negatives - len(kept))
        return Sample(kept, "truncated" if cut else None)


@dataclasses.dataclass(frozen=True)
class ScoredPairEncoding(PairEncoding):
    """Two texts, and a score that says how alike they are."""

    def examples(self, fields: dict[str, Any]) -> list[Example]:
        if "text_pair" not in fields:
            raise BadRecord("embedding needs an anchor and a positive, or two texts and a score")
        first, second = super().examples({"anchor": fields["text"], "positive": fields["text_pair"]})
        return [ScoredText(first.text, targets=[number_of(fields)]), second]

    def sample(self, examples: list[Any], encoded: list[Encoded]) -> Sample:
        texts, tally = super().sample(examples, encoded)
        return Sample(texts and [*texts, packed(examples[0].targets)], tally)


class ScoredPairSource(ColumnSource):
    def fetch(self, indices: np.ndarray, epoch: int) -> dict[str, Any]:
        batch = super().fetch(indices, epoch)
        return batch | {"score": unpacked(batch["score"])[:, 0]}


class Embedding(Task):
    name = "embedding"
    pipeline_tag = "sentence-similarity"
    kinds = ("pairs", "labelled")
    takes = "records of anchor and positive"
    input_field = "text"
    head = Head("AutoModel", "FEATURE_EXTRACTION", new=True)
    own_loss = whole_batch = True
    _positives, _negatives = 1, 0  # the most that a record has, in any source so far
    _scored: bool | None = None  # whether the records are pairs with a score

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        return (
            "from sentence_transformers import SentenceTransformer\n"
            "\n"
            "model = SentenceTransformer(path)\n"
            'vectors = model.encode(["Your text", "Another text"])\n'
            "print(model.similarity(vectors, vectors))\n"
        )

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        kinds = ("AutoModelForMaskedLM", "AutoModelForCausalLM")
        suits = pretrained and not pretrained.is_encoder_decoder and any(map(pretrained.loads_as, kinds))
        return None if suits else "a text encoder"

    @classmethod
    def claims(cls, records: RecordSet | None) -> bool:
        """Pairs with a score are for a model that reads both texts at once, unless the config says so."""
        return records is not None and records.kind == "pairs"

    @cached_property
    def pooling(self) -> Pooling:
        assert self.pretrained is not None
        if (pooling := Pooling.read(self.pretrained)) is None:
            mode = "mean" if CausalLM.refusal(self.pretrained) else "lasttoken"
            pooling = Pooling(
                mode, normalize=False, width=self.pretrained.config.get_text_config().hidden_size
            )
            message = f"{self.pretrained.name} names no pooling, so its vectors are made by {mode} pooling."
            self.notes.append(Note(severity="info", code="pooling", message=message))
        elif pooling.default_prompt and not self.config.train.default_prompt:
            pooling = dataclasses.replace(pooling, encoding=pooling.encoding | {"default_prompt_name": None})
        elif pooling.default_prompt:
            message = (
                f"Each text gets the model's default prompt, {pooling.default_prompt!r}, as in the export."
            )
            self.notes.append(Note(severity="info", code="default-prompt", message=message))
        return pooling

    @cached_property
    def _prompt_tokens(self) -> int:
        """How many tokens the default prompt takes, with the markers before it."""
        if self.pretrained is None or not self.pooling.default_prompt:
            return 0
        tokens = self.encoder.encode([Example(self.pooling.prepared(""))], special=True)[0].tokens
        return len(tokens) - (len(tokens) and tokens[-1] in self.pretrained.tokenizer.all_special_ids)

    def length_limit(self, pack: bool = False) -> int:
        if self.max_length is None and self.config.data.max_length is None:
            self.max_length = self.pooling.max_length
        return super().length_limit()

    def encode(self, records: RecordSet) -> Source:
        self.require(records)
        if self._scored not in (None, scored := records.kind == "labelled"):
            raise records.refuse("pairs with a score and pairs without one cannot be in one run")
        self._scored = scored
        if scored:
            how = ScoredPairEncoding(self.encoder, records.kind, self.length_limit(), 1, 0, self.pooling)
            store = self.tokenize(records, how, sequences=3)
            return ScoredPairSource(store, ("anchor", "positive", "score"), self.encoder.pad_id)
        positives, negatives = _most_texts(records)
        self._positives, self._negatives = max(self._positives, positives), max(self._negatives, negatives)
        columns, limit = _columns(positives, negatives), self.length_limit()
        encoding = PairEncoding(self.encoder, records.kind, limit, positives, negatives, self.pooling)
        return ColumnSource(self.tokenize(records, encoding, len(columns)), columns, self.encoder.pad_id)

    def adapt(self, built: BuiltModel) -> None:
        built.assets.append(dataclasses.replace(self.pooling, max_length=self.length_limit()))

    def stand_in_batch(self, tokens: Tensor, outputs: int) -> dict[str, Any]:
        return dict.fromkeys(("anchor", "positive"), super().stand_in_batch(tokens, outputs))

    def features(self, model: nn.Module, batch: Any) -> tuple[Tensor, ...]:
        """Return the vectors of each column, with zeros where a record has no text, and then the texts' ids.

        Pairs with a score have that in place of the ids. A `batch_loss` of the user's gets no ids.
        """
        if not isinstance(batch, Mapping) or "anchor" not in batch:
            raise InputError(f"embedding reads a file of {self.takes}, but a batch is {outline(batch)}.")
        assert self.pretrained is not None
        anchor, names = batch["anchor"], _columns(self._positives, self._negatives)[1:]
        absent = {name: tensor[:, :0] for name, tensor in anchor.items()}
        tokens, mask = (
            pad_sequence([batch.get(name, absent)[key].T for name in names], True, fill).mT.flatten(0, 1)
            for key, fill in (("input_ids", self.pretrained.pad_id), ("attention_mask", 0))
        )
        present = mask[:, 0].nonzero()[:, 0]
        found = self._embed(model, tokens[present], mask[present])
        vectors = (
            self._embed(model, anchor["input_ids"], anchor["attention_mask"]),
            *found.new_zeros(len(tokens), found.shape[1]).index_copy(0, present, found).chunk(len(names)),
        )
        if self._scored:
            return *vectors, batch["score"]
        if self.config.batch_loss is not None:
            return vectors
        ids = torch.cat([text_ids(anchor["input_ids"], anchor["attention_mask"]), text_ids(tokens, mask)])
        return *vectors, ids.view(len(vectors), -1).T

    def batch_loss(self, model: nn.Module, *features: Tensor) -> LossOutput:
        with torch.autocast(features[0].device.type, enabled=False):
            loss = cosent_loss(*features) if self._scored else ranking_loss(self._candidates(features))
        return LossOutput(loss, len(features[0]))

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        count = sum(name.startswith(FEATURES) for name in sums)
        features = [sums[f"{FEATURES}.{number}"] for number in range(count)]
        features = [
            each[:, : self.pooling.truncate_dim] if each.is_floating_point() and each.ndim == 2 else each
            for each in features
        ]
        if features and self._scored:
            return correlations(F.cosine_similarity(features[0], features[1]).double(), features[2].double())
        return retrieval_metrics(self._candidates(features)) if features else {}

    def _candidates(self, features: Sequence[Tensor]) -> Candidates:
        """A `step` of the user's gives vectors without ids."""
        *vectors, ids = (*features, None) if features[-1].is_floating_point() else features
        positives = 1 if self.config.step else self._positives
        return Candidates(vectors, positives, ids if self.config.train.mask_duplicates else None)

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        texts = [record.get("text", record.get("anchor")) for record in records]
        if not all(isinstance(text, str) for text in texts):
            raise BadRecord("an embedding needs a text or an anchor. Name its field, as in --field text=body")
        rows, cuts = encode_inputs(self.encoder, list(map(self.pooling.prepared, texts)), self.length_limit())
        tokens = pad_sequence(rows, True, self.encoder.pad_id).to(device_of(model))
        mask = pad_sequence([torch.ones_like(row) for row in rows], True).to(tokens.device)
        vectors = self._embed(model, tokens, mask)[:, : self.pooling.truncate_dim].tolist()
        return [{"prediction": vector} | cut for vector, cut in zip(vectors, cuts, strict=True)]

    def _embed(self, model: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
        states = model(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.pooling(states, mask, self._prompt_tokens)


def _most_texts(records: RecordSet) -> tuple[int, int]:
    """Return the most positives and the most negatives of any record. The answer is cached."""
    key = [cache.stamps(records.files), records.identity()]
    if not (most := cache.recall("text-counts", key)):
        most = [1, 0]
        for fields, _ in records.read(records.kind):
            most = list(map(max, most, map(len, _texts_of(fields))))
        cache.remember("text-counts", key, most)
    return most[0], most[1]
