import os
import sys

import numpy as np
import pytest
import torch

from mpt.data.datasets.collate import stack
from mpt.data.datasets.map_style import DatasetSource
from mpt.data.loading.prefetch import Prefetcher


class Records:
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.file.seek(1024 * index)
        return np.frombuffer(self.file.read(1024), np.float32)[0]


def test_a_data_set_that_holds_a_pipe_gets_no_loaders_unasked(tmp_path):
    (tmp_path / "records").write_bytes(bytes(60 * 1024))
    reading, writing = os.pipe()
    with (tmp_path / "records").open("rb") as file, open(reading, "rb") as pipe, open(writing, "wb"):
        records = Records(file)
        assert DatasetSource(records, stack, 0).suits_loaders()
        records.pipe = pipe
        assert not DatasetSource(records, stack, 0).suits_loaders()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its loaders")
@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_loaders_and_their_worker_read_an_open_file_apart(tmp_path, mode):
    (tmp_path / "records").write_bytes(np.arange(60, dtype=np.float32).repeat(256).tobytes())
    with (tmp_path / "records").open(mode) as file:
        source = DatasetSource(Records(file), stack, 0)
        source.digest()
        prefetcher = Prefetcher(source, torch.device("cpu"), workers=2)
        try:
            for index in range(60):
                prefetcher.push(np.array([index]), 0)
                assert prefetcher.pop().item() == index
                assert source.fetch(np.array([59 - index]), 0).item() == 59 - index
        finally:
            prefetcher.close()
