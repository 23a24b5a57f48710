import pytest
import torch
from torch import nn

from mpt.engine.compile import compile_model
from mpt.precision.mode import Precision

pytestmark = pytest.mark.long  # importing the compiler takes seconds


def stack(widths):
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, w), nn.Tanh(), nn.Linear(w, 8)) for w in widths))


@pytest.mark.parametrize(
    ("widths", "sums_in_buckets", "early", "said"),
    [
        ([4, 4, 4], True, True, "one by one"),
        ([4, 5, 6], True, False, "whole"),
        ([4, 4, 4], False, False, None),
    ],
    ids=["identical-blocks", "unlike-blocks", "alone"],
)
def test_gradients_arrive_during_the_backward_pass_where_blocks_allow(widths, sums_in_buckets, early, said):
    torch.compiler.reset()
    model = stack(widths)
    notes = compile_model(model, True, Precision("fp32", "cpu"), 0, sums_in_buckets)
    with torch.compiler.set_stance(force_backend="aot_eager"), torch.profiler.profile() as profile:
        loss = model(torch.ones(2, 8)).sum()
        loss.backward()
    backward = [e.name for e in sorted(profile.events(), key=lambda e: e.time_range.start)]
    backward = [
        name for name in backward if name in ("CompiledFunctionBackward", "torch::autograd::AccumulateGrad")
    ]
    assert (
        "CompiledFunctionBackward" in backward[backward.index("torch::autograd::AccumulateGrad") :]
    ) == early
    assert backward[0] == "CompiledFunctionBackward"
    assert [said in note.message for note in notes] == ([True] if said else [])
