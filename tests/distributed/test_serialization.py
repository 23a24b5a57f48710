import json
import math
import pickle
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import mpt
from mpt.distributed.serialization import deserialize, serialize
from mpt.errors import MptError
from mpt.runs.events import Note
from mpt.worker.heartbeat import Phase
from mpt.worker.job import WorkerSpec

VALUES = [
    [None, True, 2**70, -math.inf, "é\udc80", b"\0\xff", b"", range(1, 9, 2), Path("/a")],
    {(1, 2): {3}, 4: frozenset("a"), "counts": Counter("aab"), "tag": ["record", "os", "system", 1]},
    (torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), np.float32(0.1), np.float64(2), np.bool_(1)),
    [Note(severity="info", code="a", message="b"), WorkerSpec(device="cpu", threads=1), Phase.WAITING],
]


@pytest.mark.parametrize("value", VALUES)
def test_values_arrive_with_their_types(value):
    assert repr(deserialize(serialize(value))) == repr(value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.bool])
def test_tensors_and_arrays_arrive_bit_for_bit(dtype):
    whole = torch.linspace(-3, 3, 12).reshape(3, 4).to(dtype)
    tensors = [whole, whole.T, whole[0, 0], whole[:0], whole[:1, 1], whole[0, :1].expand(3)]
    torch.testing.assert_close(deserialize(serialize(tensors)), tensors, rtol=0, atol=0)
    for array in (each.float().numpy() for each in tensors):
        np.testing.assert_array_equal(deserialize(serialize(array)), array, strict=True)


@pytest.mark.parametrize(
    "tree",
    [
        ["record", "pathlib", "Path", None],
        ["record", "mpt.runs.writer", "EventWriter", None],
        ["record", "mpt.runs.writer", "os.getcwd", None],
        ["array", "|O", [1], ["bytes", 0, 8]],
        ["tensor", "torch.float32", [9], ["bytes", 0, 8]],
        ["eval", []],
    ],
)
def test_nothing_but_data_and_mpts_records_is_accepted(tree):
    text = json.dumps(tree).encode()
    with pytest.raises(MptError, match="does not accept"):
        deserialize(len(text).to_bytes(8, "little") + text + bytes(8))


def test_a_pickle_is_refused_and_no_other_object_is_sent():
    with pytest.raises(MptError, match="does not accept"):
        deserialize(pickle.dumps([1, 2, 3]))
    with pytest.raises(TypeError, match="cannot be sent"):
        serialize([print])


def test_no_source_calls_a_collective_that_unpickles():
    calls = re.compile(r"\b(all_gather_object|gather_object|(broadcast|scatter|send|recv)_object_list)\(")
    assert not [file for file in Path(mpt.__file__).parent.rglob("*.py") if calls.search(file.read_text())]
