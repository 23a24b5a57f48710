"""The loss and the metrics of embeddings: how each anchor ranks its positives among all other texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SCALE = 20.0  # of the cosine similarities
LEFT_OUT = -1e4  # in place of a score. Minus infinity would give NaN where an anchor has no negative
RANKED_AT_ONCE = 2**24  # similarities
SAME_TEXT = 1e-5  # candidates whose similarity to a positive is within this of 1 are that positive again


def text_ids(tokens: Tensor, mask: Tensor) -> Tensor:
    """Return a hash of each row's tokens, which padding does not change."""
    factors = torch.from_numpy(np.random.default_rng(0).integers(1, 2**40, tokens.shape[1]))
    return ((tokens + 1) * mask * factors.to(tokens.device)).sum(1)


class Candidates:
    """Anchors, and the texts that they are compared with: all columns of positives, and then of negatives.

    `vectors` has a row for each record in each column, the anchors' first. A row of zeros is no text.
    `ids` has the `text_ids` of each record's texts, by which copies are known.
    """

    def __init__(self, vectors: Sequence[Any], positives: int = 1, ids: Tensor | None = None) -> None:
        self.anchors = F.normalize(vectors[0].float())
        self.texts = F.normalize(torch.cat(list(vectors[1:])).float())
        self.present = self.texts.ne(0).any(1)
        places = torch.arange(len(self.texts), device=self.texts.device)
        self._records = places % len(self.anchors)
        self._is_positive = self.present & (places < positives * len(self.anchors))
        self._anchor_ids = None if ids is None else ids[:, 0]
        self._first_copies = places  # for each text, the place that stands for all its copies
        if ids is not None:
            self._ids = ids[:, 1:].T.flatten().contiguous()
            ordered, order = self._ids.sort()
            self._first_copies = order[torch.searchsorted(ordered, self._ids)]
        self.distinct = self._first_copies == places

    def roles(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return which texts are the own positives of these anchors, and which are their negatives.

        A text is no negative if it reads like the anchor, or like a positive that any record gives it.
        """
        own = (self._records == rows[:, None]) & self._is_positive
        if (anchor_ids := self._anchor_ids) is None:
            return own, ~own & self.present
        wanted = (anchor_ids[self._records] == anchor_ids[rows, None]) & self._is_positive
        counts = torch.zeros_like(wanted, dtype=torch.float32).index_add(
            1, self._first_copies, wanted.float()
        )
        copies = (counts[:, self._first_copies] > 0) | (self._ids == anchor_ids[rows, None])
        return own, ~copies & self.present


def ranking_loss(candidates: Candidates) -> Tensor:
    """Return the multiple negatives ranking loss: the cross-entropy of each positive against the negatives.

    An anchor with several positives has the mean of their losses.
    """
    scores = SCALE * candidates.anchors @ candidates.texts.T
    own, negative = candidates.roles(torch.arange(len(scores), device=scores.device))
    rivals = scores.masked_fill(~negative, LEFT_OUT).logsumexp(1, keepdim=True)
    return ((F.softplus(rivals - scores) * own).sum(1) / own.sum(1).clamp(min=1)).mean()


def cosent_loss(first: Tensor, second: Tensor, scores: Tensor) -> Tensor:
    """Return the CoSENT loss, which wants a pair with a higher score to be more similar than the others."""
    similarities = SCALE * F.cosine_similarity(first.float(), second.float())
    excess = (similarities[:, None] - similarities).masked_fill(scores[:, None] >= scores, LEFT_OUT)
    return F.softplus(excess.flatten().logsumexp(0))


def retrieval_metrics(candidates: Candidates) -> dict[str, float]:
    """Return how well each anchor finds a positive of its own among all the distinct texts."""
    anchors, texts, ranks = candidates.anchors, candidates.texts, []
    for rows in torch.arange(len(anchors)).split(max(1, RANKED_AT_ONCE // len(texts))):
        scores, (own, negative) = anchors[rows] @ texts.T, candidates.roles(rows)
        best, place = scores.masked_fill(~own, LEFT_OUT).max(1)
        rivals = negative & candidates.distinct & ~(texts[place] @ texts.T > 1 - SAME_TEXT)
        ranks.append(1 + (rivals & ~(scores < best[:, None])).sum(1))
    rank = torch.cat(ranks).double()
    return {"recall_at_1": float((rank == 1).double().mean()), "mrr": float((1 / rank).mean())}
