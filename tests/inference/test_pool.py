import pytest

from mpt.errors import InputError, MptError
from mpt.inference.pool import InferencePool
from mpt.worker.job import WorkerSpec
from tests.support.pool_work import fail, hold_first, name_if_roomy, name_of, state_of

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


@pytest.mark.parametrize(("other", "expected"), [("cuda:1", "cuda:1"), ("cpu", "together")])
def test_a_card_without_room_is_left_out_unless_it_is_the_only_card(capsys, other, expected):
    specs = [WorkerSpec(device="cuda:0", threads=1, memory_bytes=1), WorkerSpec(device=other, threads=1)]
    with InferencePool(name_if_roomy, specs) as pool:
        assert list(pool.map(state_of, range(3))) == [expected] * 3
    assert ("cuda:0 is left out, since it is small" in capsys.readouterr().err) == (other != "cpu")
