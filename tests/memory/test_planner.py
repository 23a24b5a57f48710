import functools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpt.config import parse_config
from mpt.config.sharding import MODES
from mpt.memory.planner.advice import ways_to_fit
from mpt.memory.planner.choice import best_plans, choose_plan, leanest_plan, needs_timing, untraced_plan
from mpt.memory.planner.explain import describe_misfit, describe_time
from mpt.memory.planner.inputs import (
    ModelSize,
    Part,
    PassBytes,
    PassCost,
    PlannedDevice,
    Speeds,
    Weights,
    Workload,
    requiring_first_host,
)
from mpt.worker.memory_plan import Role, streamed_indices

GIB = 2**30
BILLION = 10**9
STAGES, STREAMING = ("pipeline", "none"), ("none", "frozen")
SHARING = tuple(mode for mode in MODES if mode not in (STAGES, STREAMING))
FAST_LINK = 10**12


def job(trainable, frozen=0, sample=GIB // 4, blocks=24, head=0, **options):
    """A transformer's shape: a pass stores `sample` bytes for each sample, or a tenth with checkpointing.

    A sample has 1,024 tokens. The frozen head is `head` blocks' worth of work.
    """
    block = Weights(trainable=int(trainable // blocks), frozen=int(frozen // blocks))
    ends = Weights(frozen=head * (block.trainable + block.frozen))
    model = ModelSize(
        whole=Weights(trainable=int(trainable), frozen=int(frozen)) + ends,
        blocks=(block,) * blocks,
        outside_blocks=ends,
        before=Weights(),
        after=ends,
        tensors=(int(trainable // blocks // 4),) * (4 * blocks),
    )

    @functools.cache
    def pass_cost(compute, checkpointing):
        one = sample // (10 if checkpointing else 1) // (1 if compute == "fp32" else 2)
        flops = 1024 * (2 * block.trainable + (4 + 2 * checkpointing) * (block.trainable + block.frozen))
        parts = (Part(), *[Part(flops, linear(one // blocks))] * blocks, Part(1024 * 4 * ends.frozen))
        return PassCost(linear(one), parts, boundary=linear(sample // 1000))

    return Workload(
        model=model,
        pass_cost=pass_cost,
        **{"batch_size": 16, "modes": SHARING, "link_speed": FAST_LINK} | options,
    )


def linear(size):
    return PassBytes(((1, size), (8, 8 * size)))


def cards(*sizes, **options):
    common = {"half": True, "optional": True, "host_memory_bytes": 64 * GIB} | options
    return [
        PlannedDevice(name=f"cuda:{i}", memory_bytes=int(size * GIB), **common)
        for i, size in enumerate(sizes)
    ]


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
    no_offload = job(1.55 * BILLION, modes=[mode for mode in SHARING if mode[1] == "none"])
    assert choose_plan(no_offload, cards(24 - 1)) is None
    plan = choose_plan(no_offload, cards(24 - 1, 8))
    large, small = plan.workers
    assert plan.sharding == "optimizer" and large.used and small.used
    assert large.state_share + small.state_share == pytest.approx(1)
    assert small.state_share < 0.25


def test_a_tensor_goes_only_to_a_worker_that_has_room_for_all_of_it():
    workload = job(BILLION, sample=2**20, modes=SHARING[1:2])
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
    plan = choose_plan(job(billions * BILLION, link_speed=30e9), cards(*sizes, host_memory_bytes=60 * GIB))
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
    ways = ways_to_fit(parse_config(keys, tmp_path), job(2 * BILLION, modes=SHARING[:1]), cards(24, 24))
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
    workload = job(BILLION, modes=SHARING[:2])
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
    tight = job(BILLION // 1000, 3 * BILLION, sample=8 * GIB, modes=SHARING[:1])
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


def test_a_roomy_job_is_planned_without_its_activations():
    untraceable = job(0.1 * BILLION)
    assert untraced_plan(untraceable, cards(24, 8)).sharding == "none"
    assert untraced_plan(untraceable, cards(24, 2)) is None
    assert untraced_plan(untraceable, cards(24, failed=Role())) is None
    assert untraced_plan(replace(untraceable, modes=MODES[1:]), cards(24, 8)) is None


def test_passes_are_interpolated_and_extended():
    curve = PassBytes(((2, 100), (4, 100), (8, 180)))
    assert [curve.at(samples) for samples in (1, 2, 3, 6, 8, 16)] == [100, 100, 100, 140, 180, 340]
    assert PassBytes(((2, 100),)).at(6) == 300


def lora(billions, **options):
    return job(billions * BILLION // 400, billions * BILLION, **{"modes": MODES, "link_speed": 3e9} | options)


def with_speeds(devices, *ratios):
    return [replace(d, speeds=Speeds(flops=30e12 * ratio)) for d, ratio in zip(devices, ratios, strict=True)]


def cut(plan):
    return [worker.blocks for worker in plan.workers]


def test_stages_are_cut_by_speed_and_the_head_counts_with_the_last():
    def stages(*ratios, **options):
        found = with_speeds(cards(*[80] * len(ratios), optional=False), *ratios)
        return cut(choose_plan(lora(2.4, modes=[STAGES], **options), found))

    assert stages(1, 1) == [12, 12]
    assert stages(3, 1) == [18, 6]
    assert stages(1, 2, 1) == [6, 12, 6]
    assert stages(1, 1, head=4) == [14, 10]


def test_a_stage_is_held_to_its_memory_and_keeps_a_pass_for_each_later_stage():
    workload = lora(12, modes=[STAGES], gradient_checkpointing=(False,), sample=24 * 2**21)
    plan = choose_plan(workload, cards(24, 8))
    assert cut(plan) == [16, 8] and choose_plan(workload, cards(20)) is None

    plan = choose_plan(workload, cards(80, 80, 80, optional=False, micro_batch_size=1))
    state, boundary = 8 * (2 * BILLION // 2 + 16 * BILLION // 800), 24 * 2**21 // 1000
    one_pass = 8 * 2**20 + boundary  # and each end keeps what crossed it, for two more passes to replay
    expected = [3 * one_pass + 5 * boundary, 2 * one_pass + 2 * 4 * boundary, one_pass + 3 * boundary]
    assert [worker.peak_bytes - state for worker in plan.workers] == expected
    assert plan.step_bytes == 2 * 2 * 16 * boundary


def test_a_tied_embedding_is_on_both_ends_and_its_gradient_crosses_the_link():
    untied, tied = job(BILLION, modes=[STAGES]), Weights(trainable=BILLION // 10)
    model = replace(
        untied.model, whole=untied.model.whole + tied, outside_blocks=tied, before=tied, after=tied
    )
    three = cards(80, 80, 80, optional=False, micro_batch_size=1)
    without, with_it = (choose_plan(each, three) for each in (untied, replace(untied, model=model)))
    extra = [a.peak_bytes - b.peak_bytes for a, b in zip(with_it.workers, without.workers, strict=True)]
    assert extra == [16 * tied.trainable, 0, 16 * tied.trainable]
    assert with_it.step_bytes - without.step_bytes == 2 * 4 * tied.trainable


def test_the_users_blocks_stand_and_the_planner_cuts_the_rest():
    first, second, third = cards(80, 80, 80, optional=False)
    workload = lora(2.4, modes=[STAGES])
    assert cut(choose_plan(workload, [first, replace(second, blocks=2), third])) == [11, 2, 11]
    assert cut(choose_plan(workload, [replace(first, blocks=1), replace(second, blocks=23)])) == [1, 23]
    assert choose_plan(workload, [replace(first, blocks=23, memory_bytes=GIB), second]) is None


def test_every_stage_gets_a_block_that_runs():
    workload = lora(2.4, modes=[STAGES])
    workload = replace(workload, model=replace(workload.model, idle_blocks=(20, 0)))
    assert cut(choose_plan(workload, cards(80, 80, optional=False))) == [21, 3]


def test_a_worker_streams_only_what_it_has_no_room_for():
    workload = lora(12, modes=[SHARING[0], STREAMING], sample=2**20)
    plan = choose_plan(workload, cards(24, 8))
    large, small = plan.workers
    assert (plan.offload, large.streamed_blocks, large.gradient_checkpointing) == ("frozen", 0, False)
    # 0.96 × 8 GiB holds the adapters' 0.48 GB and seven blocks of 1 GB, of which two are slots.
    assert (small.streamed_blocks, small.gradient_checkpointing) == (19, True)
    assert plan.host_bytes == 19 * BILLION
    assert choose_plan(workload, cards(8, host_memory_bytes=16 * GIB)) is None
    assert choose_plan(workload, cards(8, is_cpu=True, host_memory_bytes=0)).host_bytes == 0
    assert choose_plan(workload, cards(8, is_cpu=True, can_stream=False)) is None
    assert streamed_indices(8, 4) == [1, 3, 5, 7] and streamed_indices(3, 3) == [0, 1, 2]


def test_a_slow_upload_is_hidden_behind_larger_passes_though_more_is_streamed():
    workload = lora(12, modes=[STREAMING], sample=8 * GIB)
    fast, slow = (choose_plan(workload, cards(12, speeds=Speeds(upload=u))).workers[0] for u in (1e11, 3e9))
    assert slow.streamed_blocks > fast.streamed_blocks and slow.micro_batch_size > fast.micro_batch_size


@pytest.mark.parametrize(("link", "expected"), [(50e9, "none"), (1e9, "pipeline"), (1e4, "first alone")])
def test_the_link_decides_whether_and_how_a_second_card_is_used(link, expected):
    plan = choose_plan(job(BILLION, modes=MODES, link_speed=link), cards(24, 24))
    assert (plan.sharding if plan.workers[1].used else "first alone") == expected


def test_stages_are_not_taken_for_speed_where_the_result_may_depend_on_the_passes():
    workload = job(BILLION, modes=MODES, link_speed=1e9, samples_interact=True)
    assert choose_plan(workload, cards(24, 24)).sharding == "none"
    assert choose_plan(replace(workload, modes=[SHARING[0], STAGES]), cards(12, 12)).sharding == "pipeline"


def test_a_step_is_priced_by_its_arithmetic_and_its_traffic_and_so_is_the_runner_up():
    found = cards(24, 24, speeds=Speeds(flops=10e12, memory=1e30))
    both, alone = plans = best_plans(job(BILLION, modes=SHARING[:1], link_speed=4e9), found)
    compute = 16 * 1024 * 6 * BILLION / 10e12
    assert (both.step_bytes, alone.step_bytes) == (8 * BILLION, 0)
    assert (both.step_seconds, alone.step_seconds) == pytest.approx((compute / 2 + 2, compute))
    assert "The runner-up, sharding: none on cuda:0 alone, would take 9.8" in describe_time(plans, found)


def test_nothing_is_timed_or_traced_unless_the_choice_depends_on_it():
    tiny, large = job(10**5), job(0.1 * BILLION)
    assert not needs_timing(tiny, cards(24, 8)) and not needs_timing(large, cards(24))
    assert not needs_timing(replace(large, shared_memory=True), cards(24, 8, is_cpu=True))
    assert needs_timing(large, cards(24, 8)) and needs_timing(large, cards(2))
    assert untraced_plan(large, cards(24, 8)).step_bytes == 8 * 10**8
    assert untraced_plan(replace(large, link_speed=1e8), cards(24, 8)) is None


devices = st.builds(
    PlannedDevice,
    name=st.just("card"),
    memory_bytes=st.floats(0.5, 48).map(lambda size: int(size * GIB)),
    overhead_bytes=st.sampled_from([0, GIB // 2]),
    half=st.booleans(),
    speeds=st.sampled_from([Speeds(flops=flops) for flops in (6e12, 30e12, 90e12)]),
    micro_batch_size=st.sampled_from([None, None, 4]),
    optional=st.just(True),
)
switches = st.sampled_from([(False, True), (False,), (True,)])
jobs = st.builds(
    job,
    blocks=st.sampled_from([1, 3, 24]),
    trainable=st.floats(6, 10).map(lambda digits: 10**digits),
    frozen=st.sampled_from([0, 0, BILLION, 7 * BILLION]),
    sample=st.sampled_from([2**20, GIB, 20 * GIB]),
    batch_size=st.sampled_from([2, 16, 300]),
    min_micro_batch_size=st.sampled_from([1, 2]),
    ema=st.booleans(),
    link_speed=st.sampled_from([10**8, FAST_LINK]),
    modes=st.lists(st.sampled_from(MODES), min_size=1, unique=True),
    gradient_checkpointing=switches,
    cast_model=switches,
)


@settings(max_examples=120, deadline=None)
@given(jobs, st.lists(devices, min_size=2, max_size=4), st.sampled_from([16, 64, 512]))
def test_adding_a_device_never_turns_a_fit_into_a_misfit_nor_slows_the_first_alone(workload, found, host):
    found = [replace(device, host_memory_bytes=host * GIB) for device in found]
    plans = [choose_plan(workload, found[:count]) for count in range(1, len(found) + 1)]
    fits = [plan is not None for plan in plans]
    assert fits == sorted(fits)
    for plan in filter(None, plans):
        assert plans[0] is None or plan.step_seconds <= plans[0].step_seconds + 0.02
        used = [worker for worker in plan.workers if worker.used]
        assert (plan.sharding, plan.offload) in workload.modes
        assert plan.host_bytes <= host * GIB
        assert all(0 < worker.peak_bytes <= worker.memory_bytes for worker in used)
        resident = [worker for worker in used if not worker.streamed_blocks]
        assert all(worker.gradient_checkpointing in workload.gradient_checkpointing for worker in resident)
        assert all(worker.cast_model in workload.cast_model for worker in used)
        assert all(worker.reason for worker in plan.workers if not worker.used)
        if plan.sharding != "none":
            assert sum(worker.state_share for worker in used) == pytest.approx(1, abs=1e-3)
        if plan.sharding == "pipeline":
            stages = sorted(used, key=lambda worker: worker.stage)
            assert [worker.stage for worker in stages] == list(range(len(used)))
            held = [w.first_block + place for w in stages for place in range(w.blocks)]
            assert held == list(range(len(workload.model.blocks)))
