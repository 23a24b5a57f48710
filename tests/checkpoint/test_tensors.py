import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file

from mpt.checkpoint.tensors import encode, read_tensors, write_tensors
from mpt.errors import InputError, MptError

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    size = torch.Size(shape).numel()
    offset, stride = draw(st.integers(0, 3)), draw(st.integers(1, 2))
    buffer = (torch.arange(offset + size * stride) % 7).to(draw(st.sampled_from(DTYPES)))
    return buffer[offset::stride].view(shape).permute(draw(st.permutations(range(len(shape)))))


@given(st.dictionaries(st.text(max_size=5), views(), max_size=4))
def test_the_safetensors_library_reads_back_any_view(tensors):
    torch.testing.assert_close(load(b"".join(encode(tensors))), tensors, rtol=0, atol=0)


def test_tied_and_channels_last_weights_load_into_a_fresh_model(tmp_path):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5), torch.nn.Conv2d(2, 4, 3))
        model[1].weight = model[0].weight
        return model

    saved, fresh = build().to(memory_format=torch.channels_last), build()
    write_tensors(tmp_path / "model.safetensors", saved.state_dict())
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_large_sparse_complex_and_trainable_tensors_keep_their_values(tmp_path):
    tensors = {
        "large": torch.arange(2**20 + 3, dtype=torch.float64),
        "sparse": torch.eye(3).to_sparse(),
        "complex": torch.tensor([1 + 2j]).conj(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
    }
    write_tensors(tmp_path / "t", tensors)
    for name, tensor in read_tensors(tmp_path / "t").items():
        assert torch.equal(tensor, tensors.pop(name).to_dense())
    assert not tensors


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_tensors(tmp_path / "t", {"a": torch.ones(2)})
    with pytest.raises(MptError, match='"extra" is a dict'):
        write_tensors(tmp_path / "t", {"a": torch.zeros(2), "extra": {}})
    assert read_tensors(tmp_path / "t")["a"].tolist() == [1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["t"]


def test_a_pickle_is_refused_and_never_unpickled(tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "t.pt")
    with pytest.raises(InputError, match="not a whole safetensors file"):
        read_tensors(tmp_path / "t.pt")
