import os
import pty
import sys
import time

import pytest

from mpt.runs import events
from mpt.runs.load import load_run
from mpt_cli.views.check import print_plan
from mpt_cli.views.dashboard import dashboard
from mpt_cli.views.live import RunView
from mpt_cli.views.summary import print_summary
from tests.support.scripted_run import SCALER, ScriptedRun, plan

HOSTILE = "[/bold] :smile: <script>"


def drawn(scripted, width=80, height=24):
    return dashboard(load_run(scripted.folder.path), width, height, time.time()).plain


def crowded(scripted, workers):
    """Everything that the dashboard can show, at once."""
    plans = [
        plan(r, device=f"cuda:{r}", precision="fp16", emulated=True, slowdown=2.3) for r in range(workers)
    ]
    scripted.start(10**6, plans, policy="el-che", sync_delay=0.02, growth_interval=2000)
    window = {"anchor": 12, "drift": 0.031, "effective_batch": 32.0, "window_samples": 768.0}
    scripted.train(
        100, scale=lambda step: 32768.0, scaler=SCALER, own={"scaler": SCALER}, tokens=10**6, **window
    )
    scripted.validate(2.0, val_perplexity=7.39)
    scripted.emit(
        events.Gain(step=30, ratio=1.38, alone_rank=0, message="8 workers: about 1.38× rank 0 alone")
    )
    return scripted.emit(events.Note(severity="warning", code="x", message="long\nwords " * 30, fix="a.b=1"))


def test_the_dashboard_fits_80_by_24_with_eight_workers(scripted):
    shown = drawn(crowded(scripted, 8))
    lines = shown.splitlines()
    assert len(lines) <= 23 and max(map(len, lines)) <= 80
    assert [line.split()[-3:] for line in lines if "cuda:" in line] == [["32,768", "3", "1920"]] * 8
    for words in (
        "step 100/1,000,000",
        " left",
        "perplexity 7.39",
        "samples/s",
        "3 overflows, 2 increases, 3 decreases",
        "anchor 12, drift 0.031, effective batch 32",
        "simulated: slowdown on 8 workers, sync_delay 20 ms",
        "about 1.38× rank 0 alone",
        "try: a.b=1",
    ):
        assert words in shown


@pytest.mark.parametrize(
    ("width", "height", "workers"), [(80, 24, 32), (40, 10, 2), (10, 2, 2), (200, 60, 32)]
)
def test_the_dashboard_fits_any_terminal(scripted, width, height, workers):
    lines = drawn(crowded(scripted, workers), width, height).splitlines()
    assert len(lines) < height and max(map(len, lines)) <= width
    assert any("more" in line for line in lines) == (width == 80)


def test_the_dashboard_gives_time_left_shares_and_the_next_growth(scripted):
    scripted.start(800, growth_interval=200).train(100, scale=lambda step: 32768.0, scaler=SCALER)
    shown = drawn(scripted)
    assert "0:10, 1:15 left" in shown  # 700 steps of 0.1 s, and pauses as so far
    assert "640 samples/s" in shown and "grows in 120 steps" in shown
    assert shown.splitlines()[-1].split()[:8] == ["1", "cpu", "fp32", "50%", "90%", "0%", "2%", "5%"]


def test_statistics_can_be_turned_off(tmp_path):
    scripted = ScriptedRun(tmp_path, config={"log": {"statistics": False}})
    assert "32,768" not in drawn(crowded(scripted, 2))


def test_start_up_says_which_phase_it_is_in(scripted, capsys):
    with RunView(scripted.folder) as view:
        assert "starting the workers" in dashboard(view.run, 80, 24, 0).plain
        scripted.emit(events.Starting(phase="model"))
        view.refresh()
        assert "loading the model" in dashboard(view.run, 80, 24, 0).plain
    assert "start-up: loading the model" in capsys.readouterr().out


def test_piped_output_is_plain_lines_as_the_run_goes(scripted, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with RunView(scripted.folder) as view:
        scripted.start().train(10)
        view.refresh()
        early = capsys.readouterr().out
        assert "64 samples a step, split 32 + 32" in early and "step 10/100  loss" in early
        view.print("\x1b[31mfrom the user\x1b[0m")
        scripted.emit(events.Gain(step=30, ratio=0.8, alone_rank=0, message="about 0.80×", fix="a=1"))
        scripted.train(100).validate(1.5).end()
    print_summary(scripted.folder)
    late = capsys.readouterr().out
    for words in (
        "from the user\n",
        "about 0.80×. Try: a=1",
        "validation: loss 1.5",
        "step 100/100",
        "completed",
    ):
        assert words in late
    assert "\x1b" not in early + late


def test_a_resume_does_not_repeat_the_earlier_launch(scripted, capsys):
    scripted.start().train(50).validate(2.0).emit(events.Note(severity="info", code="x", message="old news"))
    scripted.end("interrupted", 130)
    scripted.launcher.write(events.Note(severity="warning", code="y", message="passed over step-50"))
    with RunView(scripted.folder):
        scripted.start(step=40, resumed_from="step-40").train(60)
    output = capsys.readouterr().out
    assert "passed over step-50" in output and "going on from step 40" in output
    assert "old news" not in output and "validation:" not in output


@pytest.fixture
def on_terminal(monkeypatch):
    """Calls a function with a terminal for standard output, and gives what that received."""

    def call(function):
        reader, writer = pty.openpty()
        with open(writer, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            function()
            print("THE END", flush=True)
            received = b""
            while b"THE END" not in received:
                received += os.read(reader, 1 << 16)
        os.close(reader)
        return received.decode()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("CI", raising=False)
    return call


def test_a_terminal_gets_the_dashboard_except_in_ci(tmp_path, on_terminal, monkeypatch):
    def watch():
        scripted = ScriptedRun(tmp_path / str(time.monotonic_ns()), name=HOSTILE)
        with RunView(scripted.folder) as view:
            scripted.start(workers=1).train(10)
            view.print(f"printed {HOSTILE}")

    shown = on_terminal(watch)
    assert "precision share" in shown and f"printed {HOSTILE}" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # the cursor is given back
    monkeypatch.setenv("CI", "true")
    shown = on_terminal(watch)
    assert "step 10/100" in shown and "\x1b" not in shown


def test_users_words_stay_text_in_every_terminal_view(tmp_path, capsys, inspect):
    scripted = ScriptedRun(tmp_path / "[red]", name=HOSTILE, config={"seed": HOSTILE}).start().train(10)
    scripted.validate(1.0, **{HOSTILE: 2}).emit(
        events.Note(severity="error", code="x", message=f"{HOSTILE}\x1b[2J")
    )
    scripted.end("failed", 1, message=f"raised {HOSTILE}")
    other = ScriptedRun(tmp_path / "other").start().train(10)
    print_summary(scripted.folder)
    print_plan(scripted.folder)
    printed = capsys.readouterr().out
    assert f"raised {HOSTILE}" in printed
    for output in (
        printed,
        drawn(scripted),
        inspect(scripted.folder.path),
        inspect(scripted.folder.path, other.folder.path),
    ):
        assert HOSTILE in output and "\x1b" not in output
    assert "[red]" in inspect(tmp_path)


def test_the_plan_of_a_real_check(pool, tmp_path, capsys):
    config = {"model": {"target": "tests.support.toys:mlp", "args": {"norm": True}}}
    config |= {"data": {"train": "tests.support.toys:points"}, "train": {"batch_size": 11}}
    config["distributed"] = {"policy": "ddp", "workers": ["cpu", {"device": "cpu", "micro_batch_size": 3}]}
    print_plan(load_run(pool.train(config, tmp_path / "check", check=True).folder).folder)
    output = capsys.readouterr().out
    assert "11 samples a step, split 6 + 5" in output and "BatchNorm sees only" in output
    assert "gradient cosine" in output and "lowest cosines in fp16" in output
    assert next(line for line in output.splitlines() if line.startswith("1 ")).split()[-4:-2] == ["5", "3"]


def test_a_steps_loss_is_its_own_and_a_mean_is_called_one(scripted, capsys):
    with RunView(scripted.folder):
        scripted.start().train(100, loss=lambda step: 200.0 - step).end()
    print_summary(scripted.folder)
    output = capsys.readouterr().out
    assert "step 100/100  loss 100  " in output
    assert "loss 102, the mean of the last 5 steps" in output
    assert "loss   100 " in drawn(scripted)
