import sys
import weakref

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from mpt.memory.model_size import held_bytes
from mpt.models.mapped import releasing_files, same_values, unmap_read_pages

MIB = 2**20

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's pages")


@pytest.fixture
def mapped(tmp_path):
    """Eight weights of 4 MiB, each filled with its number, that map one file."""
    file = tmp_path / "model.safetensors"
    save_file({str(n): torch.full((MIB,), float(n)) for n in range(8)}, file)
    return nn.ParameterList(load_file(file).values()).requires_grad_(False)


def resident_mib(folder):
    return sum(each.rss for each in psutil.Process().memory_maps() if str(folder) in each.path) / MIB


def test_weights_that_were_read_leave_the_resident_size_and_can_be_read_again(mapped, tmp_path):
    with releasing_files(mapped):
        first = [weight.half().max().item() for weight in mapped]
    released = resident_mib(tmp_path)
    assert [weight.max().item() for weight in mapped] == first == list(range(8))
    assert released < 16 and resident_mib(tmp_path) >= 32


def test_comparing_a_tied_table_with_its_copy_holds_only_a_piece_of_each(tmp_path, monkeypatch):
    table, held, equal = torch.arange(16.0 * MIB), [], torch.equal
    other = table.clone().index_fill(0, torch.tensor(16 * MIB - 1), 0)
    save_file({"table": table, "copy": table.clone(), "other": other}, tmp_path / "model.safetensors")
    stored = load_file(tmp_path / "model.safetensors")
    monkeypatch.setattr(torch, "equal", lambda a, b: (equal(a, b), held.append(resident_mib(tmp_path)))[0])
    assert same_values(stored["table"], stored["copy"]) and not same_values(stored["table"], stored["other"])
    assert max(held) < 64


def test_weights_that_were_quantized_leave_the_resident_size(mapped, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    with releasing_files(mapped):
        for weight in mapped:
            bnb.functional.quantize_4bit(weight.detach(), quant_type="nf4")
    assert resident_mib(tmp_path) < 16


def test_what_was_written_to_a_weight_or_is_in_no_file_is_kept(mapped):
    mapped[2][MIB // 2] = 100.0
    array = torch.ones(MIB).numpy()  # a tensor made from an array cannot be resized either
    with releasing_files(mapped):
        mapped[3].add_(1)
        for _ in range(2):
            found = [mapped[2].max(), mapped[3].min(), torch.from_numpy(array).min()]
    assert [each.item() for each in found] == [100, 4, 1]


def test_a_mapped_weight_is_not_the_process_own_and_one_on_the_meta_device_would_be(mapped):
    mapped.append(torch.zeros(10))
    assert held_bytes(mapped) == 40
    assert held_bytes(nn.Linear(10, 10, bias=False, device="meta")) == 400


def test_the_pages_of_tensors_that_were_dropped_go_with_those_that_are_kept(mapped, tmp_path):
    assert sum(weight.max().item() for weight in mapped) == 28
    unmap_read_pages([mapped[0]])
    assert resident_mib(tmp_path) == 0 and mapped[7].min() == 7


def test_a_weight_that_is_replaced_meanwhile_is_freed(mapped):
    first = weakref.ref(mapped[0])
    with releasing_files(mapped.parameters()):
        mapped[0] = torch.zeros(1)
        assert first() is None
