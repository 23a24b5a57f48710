"""The one place that asks which policy is on: it picks the link and the planner to match."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from mpt.balance import BatchSplitter
from mpt.config import Config
from mpt.devices.backend import choose_backend
from mpt.distributed.collective import BUCKET_ELEMENTS, CollectiveLink, cut_buckets
from mpt.distributed.group import Group
from mpt.distributed.link import Cargo, Link
from mpt.distributed.shared import SharedLink
from mpt.errors import InputError
from mpt.precision.flat import FlatLayout
from mpt.training.columns import USED, Column
from mpt.training.groups import ParameterGroup
from mpt.training.materials import Materials
from mpt.training.optimizer import state_kinds
from mpt.training.planners import BatchPlanner, EqualSplitter, Splitter, WindowPlanner
from mpt.training.trial import TrialResult
from mpt.training.window_rule import WindowRule

# A compiled model is given no more than this many sizes of share.
COMPILED_SIZES = 8


@dataclass(frozen=True)
class Links:
    gradients: Link  # a link to nobody under local steps
    weights: Link | None = None  # under local steps
    sharded: bool = False

    @property
    def name(self) -> str:
        return (self.weights or self.gradients).name


def policy_in_force(config: Config, workers: int) -> str:
    section = config.distributed
    lone = workers == 1 or section.el_che.max_anchor == 0
    return "balanced" if section.policy == "el-che" and lone else section.policy


class Wiring:
    def __init__(
        self, config: Config, group: Group, materials: Materials, results: Sequence[TrialResult]
    ) -> None:
        self._config, self._group, self._materials, self._results = config, group, materials, results
        self.policy = policy_in_force(config, group.size)
        self._on_cpus = all(result.plan.device == "cpu" for result in results)
        self._neighbours = self._on_cpus and len({result.launch for result in results}) == 1

    def links(self, layout: FlatLayout, groups: Sequence[ParameterGroup], buffers: int) -> Links:
        config, device = self._config, self._materials.device
        local = self.policy == "el-che" and config.distributed.el_che.average == "weights"
        if local or self._group.size == 1:
            own = Link(torch.zeros(layout.size, dtype=torch.float32, device=device), torch.zeros(0))
            cargo = Cargo(layout.size, buffers, USED)
            return Links(own, (self._shared(cargo, 0) or self._collective(cargo, None)) if local else None)
        cargo = Cargo(layout.size, buffers, USED + len(layout.names))
        copies = 0
        if config.optimizer.name and not any(result.writes_weights for result in self._results):
            options = [{**config.optimizer.options(), **group.options} for group in groups]
            copies = 1 + len(state_kinds(config.optimizer.name, options))
        if shared := self._shared(cargo, copies):
            return Links(shared, sharded=copies > 0)
        return Links(self._collective(cargo, layout))

    def planner(self, links: Links) -> BatchPlanner:
        config, group, materials = self._config, self._group, self._materials
        # A sharded update waits for everybody first, so its time is no part of a worker's pace.
        busy = slice(Column.DATA, Column.OPTIMIZER if links.sharded else Column.LINK)
        common = materials.order, self._splitter(), group.rank, group.size, busy, materials.data.train.lengths
        if self.policy != "el-che":
            return BatchPlanner(*common)
        can_hide = not self._neighbours or config.distributed.sync_delay > 0
        return WindowPlanner(*common, rule=WindowRule(config.distributed.el_che, group.size, can_hide))

    def _splitter(self) -> Splitter:
        config, workers, least = self._config, self._group.size, self._materials.min_batch_size
        if self.policy == "ddp" or workers == 1:
            return EqualSplitter(workers, least)
        hint = config.distributed.el_che.speed_hint if self.policy == "el-che" else None
        if hint and hint.slow_rank >= workers:
            raise InputError(
                f"distributed.el_che.speed_hint.slow_rank is {hint.slow_rank}, "
                f"and the ranks are 0 to {workers - 1}"
            )
        sizes = COMPILED_SIZES * workers
        return BatchSplitter(
            workers,
            minimum=least,
            quantum=max(1, config.train.batch_size // sizes) if config.train.compile else 1,
            fixed_seconds=[result.fixed_seconds for result in self._results],
            speed_hint=(hint.slow_rank, hint.ratio) if hint else None,
        )

    def _shared(self, cargo: Cargo, copies: int) -> Link | None:
        section = self._config.distributed
        if not (self._neighbours and section.shared_memory):
            return None
        # An overlapped sync runs beside the worker's own compute, and must not spin on its core.
        spins = bool(self._materials.seat.cores) and not (
            section.sync_delay or section.el_che.overlap is True
        )
        return SharedLink.open(self._group, cargo, copies=copies, delay=section.sync_delay, spins=spins)

    def _collective(self, cargo: Cargo, layout: FlatLayout | None) -> Link:
        """Gradients go in buckets where an accelerator can send them while it computes."""
        buckets = []
        if layout and not self._on_cpus:
            buckets = cut_buckets(
                layout.offsets, _positions(self._materials.built.module, layout), BUCKET_ELEMENTS
            )
        return CollectiveLink(
            self._group,
            cargo,
            self._materials.device,
            backend=choose_backend([r.uuid for r in self._results], [r.build for r in self._results]),
            buckets=buckets,
            delay=self._config.distributed.sync_delay,
        )


def _positions(model: nn.Module, layout: FlatLayout) -> list[int]:
    places = {name: place for place, (name, _) in enumerate(model.named_parameters())}
    return [places[name] for name in layout.names]
