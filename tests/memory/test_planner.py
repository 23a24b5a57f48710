from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpt.config import parse_config
from mpt.config.sharding import MODES
from mpt.memory.planner.advice import ways_to_fit
from mpt.memory.planner.choice import choose_plan, leanest_plan, untraced_plan
from mpt.memory.planner.explain import describe_misfit
from mpt.memory.planner.inputs import Device, ModelSize, PassBytes, Weights, Workload, requiring_first_host
from mpt.worker.memory_plan import Role

GIB = 2**30
BILLION = 10**9


def job(trainable, frozen=0, sample=GIB // 4, blocks=24, **options):
    """A transformer's shape: a pass stores `sample` bytes for each sample, or a tenth with checkpointing."""
    model = ModelSize(
        whole=Weights(trainable=int(trainable), frozen=int(frozen)),
        block=Weights(trainable=int(trainable // blocks), frozen=int(frozen // blocks)),
        outside_blocks=Weights(),
        tensors=(int(trainable // blocks // 4),) * (4 * blocks),
    )

    def pass_bytes(compute, checkpointing):
        one = sample // (10 if checkpointing else 1) // (1 if compute == "fp32" else 2)
        return PassBytes(((1, one), (8, 8 * one)))

    return Workload(model=model, pass_bytes=pass_bytes, **{"batch_size": 16, "modes": MODES} | options)


def cards(*sizes, **options):
    common = {"half": True, "optional": True, "host_memory_bytes": 64 * GIB} | options
    return [Device(name=f"cuda:{i}", memory_bytes=int(size * GIB), **common) for i, size in enumerate(sizes)]


def test_a_job_that_fits_is_left_alone():
    plan = choose_plan(job(0.1 * BILLION), cards(24, 8))
    assert (plan.sharding, plan.offload, plan.host_bytes) == ("none", "none", 0)
    for worker in plan.workers:
        assert worker.used and worker.micro_batch_size is None
        assert not (worker.gradient_checkpointing or worker.cast_model or worker.needs_half)
        assert worker.peak_bytes == 16 * 10**8 + 8 * GIB // 8  # AdamW's 16 bytes, and half a batch in half


def test_smaller_passes_come_first_and_are_the_largest_that_fit():
    plan = choose_plan(job(0.25 * BILLION, sample=2 * GIB), cards(24, 8))
    assert plan.sharding == "none"
    assert [worker.micro_batch_size for worker in plan.workers] == [None, 3]  # 0.96 × 8 − 3.73 GiB


def test_checkpointing_is_for_the_worker_that_needs_it():
    plan = choose_plan(job(BILLION // 1000, 3 * BILLION, sample=8 * GIB), cards(24, 8))
    assert plan.sharding == "none"
    assert [worker.gradient_checkpointing for worker in plan.workers] == [False, True]
    assert [worker.needs_half for worker in plan.workers] == [False, True]


def test_the_state_is_dealt_by_memory_so_a_second_card_makes_the_largest_model_larger():
    no_offload = job(1.55 * BILLION, modes=[mode for mode in MODES if mode[1] == "none"])
    assert choose_plan(no_offload, cards(24 - 1)) is None
    plan = choose_plan(no_offload, cards(24 - 1, 8))
    large, small = plan.workers
    assert plan.sharding == "optimizer" and large.used and small.used
    assert large.state_share + small.state_share == pytest.approx(1)
    assert small.state_share < 0.25


def test_a_tensor_goes_only_to_a_worker_that_has_room_for_all_of_it():
    workload = job(BILLION, sample=2**20, modes=MODES[1:2])
    sizes = (BILLION // 2, *(BILLION // 20,) * 10)
    workload = replace(workload, model=replace(workload.model, tensors=sizes))
    plan = choose_plan(workload, cards(11, 14.5, 11, half=False))
    assert plan.owners[0] == 1
    for rank, worker in enumerate(plan.workers):
        owned = sum(size for size, owner in zip(sizes, plan.owners, strict=True) if owner == rank)
        assert worker.state_share == owned / BILLION
    assert choose_plan(workload, cards(*[11] * 8, half=False)) is None


def test_a_worker_with_room_for_the_weights_alone_owns_next_to_nothing():
    plan = choose_plan(job(BILLION, sample=GIB), cards(80, 4.3, half=False, optional=False))
    assert plan.sharding == "optimizer"
    assert plan.workers[1].state_share < 0.01


@pytest.mark.parametrize(
    ("billions", "sizes", "expected"),
    [
        (3, (24,), ("optimizer", "optimizer")),
        (3, (12,) * 8, ("optimizer", "none")),
        (7, (20,) * 8, ("full", "none")),
        (3, (4,), ("full", "weights")),
    ],
)
def test_each_step_down_is_taken_when_it_is_the_fastest_that_fits(billions, sizes, expected):
    plan = choose_plan(job(billions * BILLION), cards(*sizes, host_memory_bytes=60 * GIB))
    assert (plan.sharding, plan.offload) == expected
    assert plan.host_bytes == pytest.approx(0 if plan.offload == "none" else 16 * billions * BILLION)


def test_the_host_is_the_limit_of_offload():
    assert choose_plan(job(7 * BILLION), cards(8, host_memory_bytes=128 * GIB)).offload == "weights"
    assert choose_plan(job(7 * BILLION), cards(8, host_memory_bytes=64 * GIB)) is None


def test_a_host_with_room_for_one_shard_keeps_one_of_its_cards():
    workload = job(7 * BILLION)
    found = [*cards(8, host="a"), *cards(12, 8, host="b")]
    assert choose_plan(workload, found[:2]).offload == "weights"
    assert [worker.used for worker in choose_plan(workload, found).workers] == [True, True, False]


@pytest.mark.parametrize(("sharding", "offered"), [("auto", True), ("none", False)])
def test_a_suggested_policy_is_planned_with_the_other_settings_kept(tmp_path, sharding, offered):
    distributed = {"policy": "el-che", "sharding": sharding}
    keys = {"model": "net.py:Net", "data": {"train": "data.py:train_set"}, "distributed": distributed}
    ways = ways_to_fit(parse_config(keys, tmp_path), job(2 * BILLION, modes=MODES[:1]), cards(24, 24))
    assert ("distributed.policy=balanced" in ways) == offered


def test_a_misfit_names_the_pass_that_its_peak_is_for():
    plan = leanest_plan(job(7 * BILLION, min_micro_batch_size=2), cards(24, 8))
    assert [worker.micro_batch_size for worker in plan.workers] == [2, 2]


def test_full_sharding_has_room_to_gather_frozen_embeddings():
    small = job(BILLION // 100, frozen=BILLION, sample=1000, modes=(("full", "none"),))
    large = replace(small, model=replace(small.model, outside_blocks=Weights(frozen=GIB // 4)))
    without, with_them = (choose_plan(each, cards(24, 24)).workers[0].peak_bytes for each in (small, large))
    assert with_them - without == pytest.approx(2 * GIB, rel=1e-3)


def test_a_cpu_worker_needs_room_for_the_model_that_it_builds_before_it_keeps_its_part():
    workload = job(BILLION // 100, frozen=BILLION)
    maps, builds, has_room = (
        cards(size, size, half=False, optional=False, is_cpu=True, built_bytes=built)
        for size, built in [(3, 0), (3, 4 * BILLION), (3.8, 4 * BILLION)]
    )
    assert choose_plan(workload, maps).sharding == "full"
    assert choose_plan(workload, builds) is None
    assert "needs 3.7 GiB to load the data and build the whole model" in describe_misfit(workload, builds)
    assert [worker.peak_bytes for worker in choose_plan(workload, has_room).workers] == [4 * BILLION] * 2


def test_a_card_that_cannot_help_is_left_out_unless_the_user_listed_it():
    workload = job(BILLION, modes=MODES[:2])
    plan = choose_plan(workload, cards(24, 1))
    assert (plan.sharding, [worker.used for worker in plan.workers]) == ("none", [True, False])
    assert "1.0 GiB" in plan.workers[1].reason
    assert choose_plan(workload, cards(24, 1, optional=False)) is None


def test_a_host_with_a_small_card_is_left_out_unless_it_keeps_the_run(tmp_path):
    workload, (large,), (small,) = job(BILLION), cards(24, host="a"), cards(0.1, host="b")
    large_first, small_first = requiring_first_host([large, small]), requiring_first_host([small, large])
    assert [each.used for each in choose_plan(workload, large_first).workers] == [True, False]
    assert choose_plan(workload, small_first) is None
    config = parse_config({"model": {"name": "mlp"}, "data": {"train": "a.csv"}}, tmp_path)
    assert ways_to_fit(config, workload, small_first)[0].startswith("--node-rank 0 on a host")


def test_a_card_that_would_slow_the_others_is_left_out():
    plan = choose_plan(job(BILLION), cards(24, 24, 1.5))
    assert (plan.sharding, [worker.used for worker in plan.workers]) == ("none", [True, True, False])
    assert "slow" in plan.workers[2].reason


def test_what_the_user_set_is_never_overridden():
    tight = job(BILLION // 1000, 3 * BILLION, sample=8 * GIB, modes=MODES[:1])
    assert choose_plan(tight, cards(8)).workers[0].gradient_checkpointing
    assert choose_plan(replace(tight, gradient_checkpointing=(False,)), cards(8)) is None
    assert choose_plan(tight, cards(8, micro_batch_size=16)) is None
    assert choose_plan(tight, cards(80, micro_batch_size=2)).workers[0].micro_batch_size == 2
    assert choose_plan(job(1000, modes=[("full", "none")]), cards(24, 8)).sharding == "full"


def test_running_out_of_memory_always_leads_to_a_plan_that_asks_less_and_ends():
    workload, (large, small) = job(0.3 * BILLION, sample=4 * GIB), cards(24, 8, optional=False)
    seen = []
    while plan := choose_plan(workload, [large, small]):
        worker = plan.workers[1]
        seen.append((plan.sharding, plan.offload, worker.peak_bytes))
        small = replace(small, failed=plan.role(1))
        assert len(seen) < 20
    assert seen[0][0] == "none" and seen[-1][:2] == ("full", "weights")
    peaks = [peak for *_, peak in seen]
    assert peaks == sorted(set(peaks), reverse=True)


def test_a_roomy_job_is_planned_without_tracing_a_pass():
    untraceable = replace(job(0.1 * BILLION), pass_bytes=None)
    assert untraced_plan(untraceable, cards(24, 8)).sharding == "none"
    assert untraced_plan(untraceable, cards(24, 2)) is None
    assert untraced_plan(untraceable, cards(24, failed=Role())) is None
    assert untraced_plan(replace(untraceable, modes=MODES[1:]), cards(24, 8)) is None


def test_passes_are_interpolated_and_extended():
    curve = PassBytes(((2, 100), (4, 100), (8, 180)))
    assert [curve.at(samples) for samples in (1, 2, 3, 6, 8, 16)] == [100, 100, 100, 140, 180, 340]
    assert PassBytes(((2, 100),)).at(6) == 300


devices = st.builds(
    Device,
    name=st.just("card"),
    memory_bytes=st.floats(0.5, 48).map(lambda size: int(size * GIB)),
    overhead_bytes=st.sampled_from([0, GIB // 2]),
    half=st.booleans(),
    speed=st.sampled_from([0.2, 1, 3]),
    micro_batch_size=st.sampled_from([None, None, 4]),
    optional=st.just(True),
)
switches = st.sampled_from([(False, True), (False,), (True,)])
jobs = st.builds(
    job,
    blocks=st.sampled_from([1, 24]),
    trainable=st.floats(6, 10).map(lambda digits: 10**digits),
    frozen=st.sampled_from([0, 0, BILLION, 7 * BILLION]),
    sample=st.sampled_from([2**20, GIB, 20 * GIB]),
    batch_size=st.sampled_from([2, 16, 300]),
    min_micro_batch_size=st.sampled_from([1, 2]),
    ema=st.booleans(),
    modes=st.lists(st.sampled_from(MODES), min_size=1, unique=True),
    gradient_checkpointing=switches,
    cast_model=switches,
)


@settings(max_examples=400)
@given(jobs, st.lists(devices, min_size=2, max_size=6), st.sampled_from([16, 64, 512]))
def test_adding_a_device_never_turns_a_fit_into_a_misfit(workload, found, host):
    found = [replace(device, host_memory_bytes=host * GIB) for device in found]
    plans = [choose_plan(workload, found[:count]) for count in range(1, len(found) + 1)]
    fits = [plan is not None for plan in plans]
    assert fits == sorted(fits)
    for plan in filter(None, plans):
        used = [worker for worker in plan.workers if worker.used]
        assert (plan.sharding, plan.offload) in workload.modes
        assert plan.host_bytes <= host * GIB
        assert all(0 < worker.peak_bytes <= worker.memory_bytes for worker in used)
        assert all(worker.gradient_checkpointing in workload.gradient_checkpointing for worker in used)
        assert all(worker.cast_model in workload.cast_model for worker in used)
        assert all(worker.reason for worker in plan.workers if not worker.used)
        if plan.sharding != "none":
            assert sum(worker.state_share for worker in used) == pytest.approx(1)
