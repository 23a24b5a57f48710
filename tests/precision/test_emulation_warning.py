import uuid

import pytest
import torch

from mpt.config import PrecisionConfig
from mpt.precision import choice


@pytest.mark.parametrize(("slowdown", "warned"), [(0.9, False), (1.1, False), (2.0, True)])
def test_emulation_is_warned_of_only_where_fp32_would_be_faster(monkeypatch, slowdown, warned):
    monkeypatch.setattr(choice, "is_native", lambda *_: False)
    monkeypatch.setattr(choice, "time_pass", lambda *given: 1.0 if given[2].name == "fp32" else slowdown)
    model, cpu = torch.nn.Linear(2, 2), torch.device("cpu")
    found = choice.choose_precision(
        "fp16", model, lambda: model(torch.ones(2)).sum(), cpu, PrecisionConfig(), uuid.uuid4()
    )
    advice = [note.fix for note in found.notes if note.severity == "warning" or note.fix]
    assert advice == ["precision.mode=fp32"] * warned
