"""The launcher's rules, without processes."""

import itertools
import signal

import pytest

from mpt.config import parse_config
from mpt.errors import InputError, PeerLost
from mpt.launch import launcher, placement
from mpt.launch.multinode.cluster import parse_cluster
from mpt.launch.output import OutputRelay
from mpt.launch.root_cause import hang_cause, root_cause
from mpt.launch.run_folder.claim import claim_folder
from mpt.launch.run_folder.recorder import RunRecorder
from mpt.launch.run_folder.resume import find_checkpoint
from mpt.launch.watchdog import Watchdog
from mpt.launch.workers.state import GroupState, WorkerState
from mpt.runs.folder import RunFolder
from mpt.worker.exit_report import describe_failure
from mpt.worker.heartbeat import Heartbeat, Phase
from mpt.worker.job import ExitReport, Outcome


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


def said(rank, kind, time, **fields):
    return WorkerState(rank=rank, gone=True, exit_report=ExitReport(kind=kind, time=time, **fields))


@pytest.mark.parametrize(
    ("workers", "rank", "words"),
    [
        ([said(0, "peer_lost", 1), said(1, "error", 2, message="mine")], 1, "rank 1 failed: mine"),
        ([said(0, "error", 2), said(1, "error", 1, message="first")], 1, "first"),
        ([said(0, "peer_lost", 1), WorkerState(rank=1, gone=True, exit_code=-9)], 1, "out of memory"),
        ([WorkerState(rank=0, gone=True, exit_code=-6), said(1, "error", 1, message="mine")], 1, "mine"),
        ([WorkerState(rank=0), WorkerState(rank=1, gone=True, exit_code=7)], 1, "status 7"),
    ],
)
def test_the_cause_is_blamed_and_not_its_victims(workers, rank, words):
    for order in itertools.permutations(workers):
        ended = root_cause([GroupState(workers=list(order))])
        assert (ended.exit_status, ended.rank) == (1, rank)
        assert words in ended.message


@pytest.mark.parametrize(
    ("outcome", "status", "exit_status"),
    [
        (Outcome(reason="completed"), "completed", 0),
        (Outcome(reason="diverged"), "diverged", 3),
        (Outcome(reason="max_time"), "interrupted", 75),
        (Outcome(reason="signal", signal=signal.SIGINT), "interrupted", 130),
        (Outcome(reason="signal", signal=signal.SIGTERM), "interrupted", 143),
    ],
)
def test_rank_0s_outcome_stands_even_if_another_dies_on_the_way_out(outcome, status, exit_status):
    ended = root_cause(
        [GroupState(workers=[said(0, "finished", 1, outcome=outcome), WorkerState(rank=1, gone=True)])]
    )
    assert (ended.status, ended.exit_status) == (status, exit_status)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (PeerLost("gone"), "peer_lost"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), "peer_lost"),
        (ConnectionResetError("Connection reset by peer"), "error"),
        (SystemExit(0), "error"),
        (InputError("no file \udcff"), "bad_input"),
    ],
)
def test_failures_are_told_apart(error, kind):
    assert ExitReport.model_validate_json(describe_failure(error).model_dump_json()).kind == kind


def hangs(states, looks=range(100)):
    watchdog = Watchdog(timeout=10)
    return next((now for now in looks if watchdog.is_hung(states(now), now)), None)


def test_only_silence_without_an_excuse_is_a_hang():
    waiting = WorkerState(rank=0, phase=Phase.WAITING)
    working = WorkerState(rank=1, phase=Phase.WORKING)
    assert hangs(lambda now: [waiting, working]) == 10
    assert hangs(lambda now: [waiting, working.model_copy(update={"beats": min(now, 30)})]) == 40
    assert hangs(lambda now: [waiting, WorkerState(rank=1, phase=Phase.EXEMPT)]) is None
    assert hangs(lambda now: [waiting, working.model_copy(update={"at_prompt": True})]) is None
    assert hangs(lambda now: [working, said(0, "finished", 1)]) == 10
    assert hangs(lambda now: [working], looks=[0, 1, 3600, 3601]) is None  # the whole job was suspended


def test_waiting_is_no_progress(tmp_path):
    launcher, worker = Heartbeat.create(tmp_path / "heartbeat"), Heartbeat(tmp_path / "heartbeat")
    for phase in (Phase.WORKING, Phase.WAITING, Phase.WAITING):
        worker.beat(phase)
    assert (launcher.beats, launcher.phase) == (1, Phase.WAITING)


def test_when_all_wait_nobody_is_blamed_and_all_stacks_show():
    workers = [WorkerState(rank=rank, phase=Phase.WAITING, stack=f"stack {rank}") for rank in (0, 1)]
    ended = hang_cause([GroupState(workers=workers)], 5)
    assert ended.rank is None
    assert "stack 0" in ended.traceback and "stack 1" in ended.traceback


class Lines(list):
    print = list.append

    def refresh(self):
        pass


def test_output_is_shown_in_whole_lines_and_a_progress_bar_as_it_ends():
    lines = Lines()
    relay = OutputRelay(lines)
    for chunk in [(0, "hal"), (1, "10%\r50%"), (0, "f\r"), (0, "\n"), (1, "\r100%\nrest")]:
        relay.show([GroupState(workers=[WorkerState(rank=0, world_size=2)], output=[chunk])])
    relay.flush()
    assert lines == ["[rank 0] half", "[rank 1] 100%", "[rank 1] rest"]


def test_a_view_that_breaks_does_not_end_the_run(capsys):
    class Broken(Lines):
        def refresh(self):
            raise KeyError("oops")

    relay = OutputRelay(Broken())
    relay.show([])
    relay.say("still here")
    assert "still here" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        (0, None, None),
        (1, 1, None),
        (2, 2, "a:1"),
        (2, None, "a:1"),
        (2, 0, None),
        (2, 0, "a"),
        (2, 0, "a:70000"),
    ],
)
def test_bad_host_options_are_refused(options):
    with pytest.raises(InputError):
        parse_cluster(*options)


def test_an_ipv6_endpoint_keeps_its_brackets():
    cluster = parse_cluster(2, 1, "[::1]:29400")
    assert (cluster.host, cluster.endpoint(5)) == ("::1", "[::1]:5")


def test_somebody_elses_config_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"), claim_folder(tmp_path, "run", may_resume=True):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_starting_over_is_said(tmp_path):
    assert find_checkpoint(RunFolder(tmp_path), expected=False) == (None, [])
    (note,) = find_checkpoint(RunFolder(tmp_path), expected=True)[1]
    assert "starts over" in note.message


def test_a_finished_run_without_checkpoints_keeps_its_weights(tmp_path):
    with claim_folder(tmp_path, "run", may_resume=False) as claim:
        RunRecorder(claim, config(tmp_path), pytest.fail).open()
    claim.folder.launcher_events.write_text('{"event":"ended","status":"completed"}\n')
    claim.folder.worker_events.write_text('{"event":"started","total_steps":8,"steps_per_epoch":8}\n')
    claim.folder.model.write_text("precious")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match="init_from"):
        launcher.train(config(tmp_path, train={"epochs": 20}), tmp_path, resume=True)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_newer_run_format_is_refused_by_name(tmp_path):
    (tmp_path / "events").mkdir()
    (tmp_path / "events/launcher.jsonl").write_text('{"event":"launched","format":7}\n')
    (tmp_path / "config.yaml").touch()
    with pytest.raises(InputError, match="format 7"), claim_folder(tmp_path, "run", may_resume=True):
        pass


def test_taking_a_run_back_spares_what_a_scheduler_put_there(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/slurm.out").touch()
    with claim_folder(tmp_path, "run", may_resume=False) as claim:
        recorder = RunRecorder(claim, config(tmp_path), pytest.fail)
        recorder.open()
        recorder.begin(restart=0)
        recorder.follow([(0, "hello")])
        assert claim.folder.report.exists()
        recorder.roll_back()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["logs", "slurm.out"]
