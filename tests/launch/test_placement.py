import pytest

from mpt.config import parse_config
from mpt.launch import placement


def config(folder, **sections):
    return parse_config({"model": {"name": "mlp"}, "data": {"train": "data:train"}} | sections, folder)


@pytest.mark.parametrize(
    ("devices", "asked", "budget", "limit", "threads"),
    [
        (["cpu"], [None], 8, None, [8]),
        (["cpu"] * 3, [None] * 3, 8, None, [2, 2, 2]),
        (["cpu"] * 3, [None] * 3, 2, None, [1, 1, 1]),
        (["cpu"] * 2, [6, None], 8, None, [6, 2]),
        (["cpu"] * 2, [6, None], 16, 3, [6, 3]),
        (["cuda:0", "cpu"], [None] * 2, 8, None, [1, 7]),
        (["cuda:0", "cuda:1"], [None] * 2, 64, None, [4, 4]),
    ],
)
def test_threads_are_divided_among_the_cores(devices, asked, budget, limit, threads):
    assert placement.divide_threads(devices, asked, budget, limit) == threads


@pytest.mark.parametrize(
    ("workers", "neighbours", "threads", "cores"),
    [
        (2, 0, [2, 2], [[0, 2], [4, 6]]),
        (1, 0, [4], [None]),
        (3, 0, [1] * 3, [None] * 3),
        (5, 0, [1] * 5, [None] * 5),
        (2, 2, [1, 1], [None, None]),
    ],
)
def test_only_workers_that_fill_the_machine_are_pinned(
    monkeypatch, tmp_path, workers, neighbours, threads, cores
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(placement, "core_budget", lambda: 4)
    monkeypatch.setattr(placement, "usable_cores", lambda: [0, 2, 4, 6])
    assigned = placement.place_workers(
        config(tmp_path, distributed={"workers": ["cpu"] * workers}), neighbours
    )
    assert [spec.threads for spec in assigned] == threads
    assert [spec.cores for spec in assigned] == cores


def test_a_workers_own_settings_win_over_the_runs(tmp_path):
    workers = [{"device": "cpu", "precision": "fp16", "micro_batch_size": 2, "slowdown": 3}, "cpu"]
    given = config(
        tmp_path, distributed={"workers": workers}, precision={"mode": "bf16"}, train={"micro_batch_size": 8}
    )
    chosen = [
        (spec.precision, spec.micro_batch_size, spec.slowdown) for spec in placement.place_workers(given)
    ]
    assert chosen == [("fp16", 2, 3), ("bf16", 8, 1)]
