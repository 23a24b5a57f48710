"""Measures how many tokens a worker should take in one pass."""

from collections.abc import Callable

import numpy as np
import torch

from mpt import cache
from mpt.data.source import spread
from mpt.devices.local import is_out_of_memory
from mpt.engine.token_budget import TokenBudget
from mpt.fastpath.path import Optimization
from mpt.training.setup.build import Setup

MIN_TOKENS = 512  # fewer never pay, so a share that is no larger is not measured
SURVEYED = 256  # samples, whose lengths stand for all
WORTH_DOUBLING = 1.10  # a doubling gains about half of what the one before it did
WORTH_TAKING = 1.03


def sizes_by_tokens(setup: Setup) -> bool:
    """Whether passes and shares may be cut by length. A user's `step` may depend on what it gets together."""
    config = setup.config
    wanted = (
        config.model.hf is not None and config.step is None and config.train.micro_batch_tokens is not None
    )
    return wanted and setup.train_data.has_lengths()


def token_budget(setup: Setup, tokens: int | None) -> TokenBudget | None:
    """A budget of `tokens`, or of what the memory plan allows if that is less."""
    tokens = min(filter(None, (tokens, setup.plan.workers[setup.rank].micro_batch_tokens)), default=None)
    joined = Optimization.JOINED.value in setup.objective.optimizations
    return TokenBudget(setup.train_data, tokens, joined) if tokens else None


def choose_pass_tokens(
    setup: Setup, share: int, precision: str, seconds_for: Callable[[np.ndarray], float]
) -> int | None:
    """The token budget of a worker that takes about `share` samples, or None for no limit."""
    source, given = setup.train_data, setup.config.train.micro_batch_tokens
    if given != "auto":
        return given
    before = setup.saved["workers"][setup.rank :][:1] if setup.saved else []
    if before and before[0]["hardware"] == setup.hardware.name and before[0].get("micro_batch_tokens"):
        return int(before[0]["micro_batch_tokens"])  # so that a resumed run rounds as it would have
    indices = spread(source.size or 1, SURVEYED)
    lengths = source.lengths_of(indices)
    on_cpu = setup.device.type == "cpu"
    if share * lengths.max() <= MIN_TOKENS:
        return MIN_TOKENS if on_cpu else None
    config = setup.identity["config"]
    key = [
        setup.hardware.name,
        setup.spec.threads,
        setup.spec.memory_bytes,
        torch.__version__,
        precision,
        share,
    ]
    key += [
        config["model"],
        config["data"],
        config["precision"],
        config["train"]["fast_path"],
        lengths.tolist(),
    ]
    if remembered := cache.recall("pass-tokens", key):
        return remembered["tokens"]
    # Samples of the usual length, so that two sizes differ in nothing else.
    usual = indices[np.argsort(abs(lengths - lengths.mean()), kind="stable")]

    def rate(count: int) -> float:
        chosen = np.resize(usual, count)
        return setup.objective.sample_costs(source, chosen, False).sum() / seconds_for(chosen)

    allowed = setup.plan.workers[setup.rank].micro_batch_tokens
    most = max(setup.min_batch_size, int(allowed / lengths.mean()) if allowed else share)
    first = max(setup.min_batch_size, min(round(MIN_TOKENS / 2 / lengths.mean()), share // 2))
    count, still_gaining = climb(rate, min(first, most), min(max(first, share), most))
    tokens: int | None = int(np.ceil(count * lengths.mean()))
    if still_gaining:
        tokens = max(MIN_TOKENS, int(2 * count * lengths.mean())) if on_cpu else None
    cache.remember("pass-tokens", key, {"tokens": tokens})
    return tokens


def climb(rate: Callable[[int], float], count: int, most: int) -> tuple[int, bool]:
    """Double `count` while `rate` gains by it. Returns the best, and whether `most` ended the gains.

    A size is tried only if it is expected to win, so the search seldom sets the run's peak memory.
    """
    try:
        best = rate(count)
        while count < most:
            larger = min(2 * count, most)
            gain = rate(larger) / best
            if gain < WORTH_DOUBLING:  # other load only ever slows a pass, so one slow timing proves little
                gain = max(gain, rate(larger) / best)
            if gain >= WORTH_TAKING:
                count, best = larger, best * gain
            if gain < WORTH_DOUBLING:
                return count, False
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return count, False
    return count, True
