import pytest

from mpt.errors import InputError, MptError
from mpt.inference.pool import InferencePool
from mpt.worker.job import WorkerSpec
from tests.support.pool_work import fail, hold_first, name_of

SPECS = [WorkerSpec(device=name, threads=1) for name in ("a", "b")]


def test_a_free_worker_takes_the_next_item_and_results_keep_their_order(tmp_path):
    with InferencePool(name_of, SPECS) as pool:
        results = list(pool.map(hold_first, [(number, tmp_path / "last") for number in range(10)]))
    assert [number for number, _ in results] == list(range(10))
    assert results[0][1] not in {worker for _, worker in results[1:]}


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("input", InputError, "^bad record$"),
        ("bug", MptError, "ZeroDivisionError"),
        ("kill", MptError, "was killed"),
    ],
)
def test_a_workers_failure_ends_the_work_with_its_cause(how, kind, message):
    with InferencePool(name_of, SPECS, first_alone=True) as pool, pytest.raises(kind, match=message):
        pool.call(fail, how)
