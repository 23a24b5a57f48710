import pytest

from mpt.runs.findings.validation import slow_fp32_validation
from mpt.runs.load import load_run
from tests.support.scripted_run import ScriptedRun, plan

GPU = {"device": "cuda:0", "precision": "bf16", "pass_seconds": {"fp32": 0.6, "bf16": 0.2}}


@pytest.mark.parametrize(
    ("worker", "seconds", "in_fp32", "said"),
    [
        (GPU, 10, True, True),
        (GPU, 0.5, True, False),
        (GPU, 10, False, False),
        (GPU | {"precision": "fp32"}, 10, True, False),
        (GPU | {"device": "cpu"}, 10, True, False),
    ],
    ids=["costly", "cheap", "already-off", "trains-in-fp32", "cpu"],
)
def test_costly_fp32_validation_on_a_gpu_is_said_with_its_key(tmp_path, worker, seconds, in_fp32, said):
    scripted = ScriptedRun(tmp_path, config={"precision": {"fp32_validation": in_fp32}})
    scripted.start(workers=[plan(0, **worker)]).train(100).end()
    run = load_run(tmp_path)
    run.progress.validation_seconds = seconds
    findings = list(slow_fp32_validation(run))
    assert [finding.fix for finding in findings] == ["precision.fp32_validation=false"] * said
    assert all("50% of the time" in each.message and "3.0× as fast" in each.message for each in findings)
