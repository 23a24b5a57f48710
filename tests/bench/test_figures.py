import json
from pathlib import Path

import pytest

from mpt.bench.advice import fastest_precision, recommend
from mpt.bench.peers import check_losses
from mpt.bench.results import LOCAL_STEPS, ROUNDING, Ratio, Report, Result
from mpt.bench.suite import geometric_means
from mpt.bench.trial import Measurement, Trial, seconds_to
from mpt.config import parse_config
from mpt.errors import MptError
from mpt_cli.views.bench import print_report

CONFIG = parse_config(
    {"model": "mlp", "data": {"train": "x.py:x"}, "train": {"steps": 8}, "distributed": {"workers": ["cpu"]}},
    Path(__file__).parent,
)


def result(name, speed=100, loss=1.0, steps=8, maths=None, reached=None):
    numbers = list(range(1, steps + 1))
    measurement = Measurement(numbers, [n / speed for n in numbers], [loss] * steps, samples_per_step=1)
    measurement.curve = [(reached, 0.5)] if reached else []
    return Result(name, Trial.of(CONFIG, target_loss=0.5), [f"name={name}"], maths, [measurement])


def test_speed_leaves_out_warm_up_and_the_last_sync():
    seconds = [30, 40, 41, 42, 43, 44, 45, 46, 99]
    assert Measurement(list(range(1, 10)), seconds, samples_per_step=64).samples_per_second == 64


def test_a_run_of_one_sync_still_has_a_speed():
    assert Measurement([10], [2.0], samples_per_step=4).samples_per_second == 20


@pytest.mark.parametrize(("target", "seconds"), [(5, 10), (3, 15), (2, 20), (1.5, 37.5), (0.5, None)])
def test_the_first_crossing_is_interpolated(target, seconds):
    assert seconds_to(target, [(10, 4), (20, 2), (30, 3), (40, 1)]) == seconds


def test_ratios_pair_the_rounds_and_average_geometrically():
    assert Ratio.of("", [2, 30, 8], [1, 10, 8]) == Ratio("", 2, 1, 3)
    (mean,) = geometric_means([Ratio("mlp, a", 2, 1, 3), Ratio("cnn, a", 8, 4, 12), Ratio("cnn, b", 1, 1, 1)])
    assert (mean.median, mean.low, mean.high) == pytest.approx((4, 2, 6))


def test_nobody_wins_by_doing_less():
    honest = [result("a"), result("b", loss=1.01), result("c"), result("local", loss=2, maths=LOCAL_STEPS)]
    assert check_losses(honest) == []
    cheats = [result("lazy", loss=1.2), result("short", steps=7), result("nan", loss=None)]
    assert sorted(line.split()[0] for line in check_losses(honest + cheats)) == ["lazy", "nan", "short"]


def test_speed_alone_never_recommends_local_steps():
    report = Report()
    results = [
        result("alone"),
        result("balanced", 140),
        result("ddp", 141),
        result("el-che", 280, maths=LOCAL_STEPS),
    ]
    recommend(report, results, [])
    assert report.recommended == ["name=balanced"]
    assert "2.00×" in report.notes[0]


@pytest.mark.parametrize(("emulated", "chosen"), [(False, "fp16"), (True, "fp32")])
def test_an_emulated_precision_is_never_recommended(emulated, chosen):
    full, half = result("fp32"), result("fp16", 120)
    full.trial, half.trial = (Trial.of(CONFIG, [f"precision.mode={name}"]) for name in ("fp32", "fp16"))
    half.measurements[0].emulated = emulated
    assert fastest_precision([full, half]) == chosen


def test_a_race_recommends_the_first_to_arrive_and_says_what_it_changes():
    report = Report()
    races = [
        result("ddp", 500),
        result("balanced", reached=9),
        result("el-che", reached=7, maths=LOCAL_STEPS),
    ]
    recommend(report, races, races)
    assert report.recommended == ["name=el-che"]
    assert LOCAL_STEPS in report.notes[0]


def test_a_target_that_nobody_reaches_is_a_problem():
    report, results = Report(), [result("alone"), result("balanced", 150)]
    recommend(report, results, results)
    assert report.recommended == ["name=balanced"]
    assert "Nothing reached" in report.problems[0]


def test_failed_contenders_are_shown_and_never_recommended(capsys):
    broken = Result("broken", Trial.of(CONFIG), failure="no [bold]kernel")
    report = Report([broken, result("half [x]", maths=ROUNDING)])
    recommend(report, report.results, [])
    print_report(report, ["mpt", "train", "my run.yaml"])
    shown = capsys.readouterr().out
    assert "mpt train 'my run.yaml' 'name=half [x]'" in shown
    assert "half [x] *" in shown
    assert "spread" not in shown
    assert "broken failed: no [bold]kernel" in shown
    assert json.loads(json.dumps(report.as_json()))["results"][0]["samples_per_second"] is None
    with pytest.raises(MptError, match="kernel"):
        recommend(Report(), [broken], [])
