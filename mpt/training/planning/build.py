"""Choosing the planner that the policy calls for."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from mpt.balance import BatchSplitter
from mpt.config import Config
from mpt.distributed.step_stats import Column
from mpt.engine.profile import WorkerProfile, on_one_cpu_host, policy_in_force
from mpt.errors import InputError
from mpt.fastpath.path import Optimization
from mpt.training.planning.planners import BatchPlanner, EqualSplitter, Splitter, WindowPlanner
from mpt.training.planning.window_rule import WindowRule
from mpt.training.setup.build import Setup

# A compiled model is given no more than this many sizes of share.
COMPILED_SIZES = 8


def build_planner(setup: Setup, profiles: Sequence[WorkerProfile], divides_update: bool) -> BatchPlanner:
    section, workers = setup.config.distributed, len(profiles)
    # A divided update waits for everybody first, so its time is no part of a worker's pace.
    busy = slice(Column.DATA, Column.OPTIMIZER if divides_update else Column.SYNC)
    splitter = _splitter(setup.config, profiles, setup.min_batch_size)
    common = (
        setup.order,
        splitter,
        setup.rank,
        workers,
        busy,
        setup.train_data.lengths,
        _costs(setup, profiles),
    )
    if policy_in_force(setup.config, workers) != "el-che":
        return BatchPlanner(*common)
    can_hide = not on_one_cpu_host(profiles) or section.sync_delay > 0
    return WindowPlanner(*common, rule=WindowRule(section.el_che, workers, can_hide))


def _costs(setup: Setup, profiles: Sequence[WorkerProfile]) -> Callable[[np.ndarray], np.ndarray] | None:
    if len(profiles) == 1 or not all(profile.by_tokens for profile in profiles):
        return None
    shared = all(Optimization.SHARED_PREFIXES.value in profile.plan.fast_path for profile in profiles)
    return functools.partial(setup.objective.sample_costs, setup.train_data, shared_prefixes=shared)


def _splitter(config: Config, profiles: Sequence[WorkerProfile], least: int) -> Splitter:
    workers, policy = len(profiles), policy_in_force(config, len(profiles))
    if policy == "ddp" or workers == 1:
        return EqualSplitter(workers, least)
    hint = config.distributed.el_che.speed_hint if policy == "el-che" else None
    if hint and hint.slow_rank >= workers:
        raise InputError(
            f"distributed.el_che.speed_hint.slow_rank is {hint.slow_rank}, "
            f"and the ranks are 0 to {workers - 1}"
        )
    speeds = [profile.speed for profile in profiles if profile.speed]
    return BatchSplitter(
        workers,
        minimum=least,
        quantum=max(1, config.train.batch_size // (COMPILED_SIZES * workers)) if config.train.compile else 1,
        fixed_seconds=[profile.fixed_seconds for profile in profiles],
        speed_hint=(hint.slow_rank, hint.ratio) if hint else None,
        speeds=speeds if len(speeds) == workers else None,
    )
