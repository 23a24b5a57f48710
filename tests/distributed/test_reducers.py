import pytest
import torch

from mpt.distributed.collective_reducer import cut_buckets
from tests.support import on_ranks, toys
from tests.support.oracle import assert_weights, job, plain_loop, seeded, toy
from tests.support.pool import Finished


def test_the_result_equals_distributed_data_parallels(pool, tmp_path):
    expected = {name: torch.tensor(values) for name, values in pool.call(2, on_ranks.stock_ddp)[0].items()}
    assert_weights(
        pool.train(job(data={"train": toy("points", size=48)}), tmp_path / "run").weights(), expected
    )


@pytest.mark.parametrize(("workers", "expected"), [(1, 0), (2, 10)])
def test_a_step_takes_one_collective_and_a_lone_worker_none(pool, tmp_path, workers, expected):
    config = job(model=toy("mlp", norm=True), distributed={"workers": workers, "shared_memory": False})
    assert pool.call(workers, on_ranks.collectives_in, pool.job(config, tmp_path / "run"))[0] == expected


def test_bucket_cap_mb_divides_the_sum(pool, tmp_path):
    config = job(distributed={"shared_memory": False, "bucket_cap_mb": 2**-18})
    buckets = len(list(toys.mlp().parameters()))
    assert pool.call(2, on_ranks.collectives_in, pool.job(config, tmp_path / "run"))[0] == 10 * (buckets + 1)


def test_buckets_are_ordered_by_when_backward_finishes_them():
    # The last two parameters in the layout are the model's first and last, as a group of biases would be.
    buckets = cut_buckets([0, 4, 8, 10, 12], [1, 2, 0, 3], elements=4)
    assert [list(bucket.parameters) for bucket in buckets] == [[1], [0], [2, 3]]


def test_buckets_start_in_one_order_whatever_arrives(pool):
    results = pool.call(3, on_ranks.bucketed_sum, [[2, 1, 0], [0, 2], []])
    assert [early for early, *_ in results] == [3, 1, 0]
    for _, needs_retry, payload, table, squares in results:
        assert (needs_retry, payload, table) == (False, [6 * n for n in range(12)], [[10], [11], [12]])
        assert squares == sum(value**2 for value in payload)


def test_a_gradient_after_its_bucket_asks_for_a_retry(pool):
    assert [needs_retry for _, needs_retry, *_ in pool.call(2, on_ranks.bucketed_sum, [[2, 2], [2]])] == [
        True,
        False,
    ]


@pytest.mark.parametrize("model", ["mlp", "Branching", "Reentrant"])
@pytest.mark.parametrize("micro", ["auto", 2])
def test_bucketed_training_equals_a_plain_loop(pool, tmp_path, model, micro):
    config = job(
        model=toy(model),
        train={"micro_batch_size": micro},
        distributed={"workers": 3, "shared_memory": False, "bucket_cap_mb": 2**-18},
    )
    run = pool.train(config, tmp_path / "run")
    plain = seeded(getattr(toys, model))
    plain_loop(plain, toys.points())
    assert_weights(run.weights(), plain)


def test_shared_memory_that_is_too_small_is_not_used(pool):
    assert pool.call(2, on_ranks.opens_shared_memory, 2**16) == [True, True]
    assert pool.call(2, on_ranks.opens_shared_memory, 2**50) == [False, False]


def test_without_shared_memory_a_run_falls_back_on_gloo(pool, tmp_path):
    given = pool.job(job(model=toy("mlp", width=4000)), tmp_path / "run", keep=False)
    outcome, _ = pool.call(2, on_ranks.train_with_small_files, given, 2**17)
    assert Finished(given.run_dir, outcome).events("started")[0]["link"] == "gloo"


def test_a_barrier_notices_a_lost_peer(pool):
    assert pool.call(2, on_ranks.notices_a_lost_peer) == [True, False]


def test_a_finished_run_lets_go_of_its_memory(pool, tmp_path):
    given = pool.job(job(model={"target": "tests.support.on_ranks:tracked_mlp"}), tmp_path / "run")
    assert (
        pool.call(2, on_ranks.weights_built_and_left, given) == [(len(list(toys.mlp().parameters())), 0)] * 2
    )
