"""Every reader refuses input past its stated limits, before it has unpacked it."""

import gzip
import struct

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from mpt.config import FileSource
from mpt.data.images.decoding import open_image
from mpt.data.readers import find_reader
from mpt.data.records import limits
from mpt.errors import InputError
from tests.support.building import data_of
from tests.support.formats import saved


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("pandas.csv", lambda: ["a", *[0] * 200_000], "Python's spelling"),
        ("a.csv", lambda: [0] * 2_000_001, "2,000,000 values"),
        ("a.jsonl", lambda: [0] * 2_000_001, "2,000,000 values"),
        ("a.parquet", lambda: [0] * 2_000_001, "2,000,000 values"),
        ("a.csv", lambda: nested(70), "nested too deeply"),
        ("a.json", lambda: nested(70), "nested too deeply"),
    ],
)
def test_a_record_of_too_many_values_or_levels_is_refused(tmp_path, name, make, message):
    with pytest.raises(InputError, match=message):
        data_of(saved(tmp_path, name, [{"messages": make()}]))


def test_an_oversized_label_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 1)), y=np.array(["a", "b" * 1001]))
    table = saved(tmp_path, "a.csv", [{"text": "a", "label": "b;" * 2_000_001}])
    for source in table, tmp_path / "a.npz":
        with pytest.raises(InputError, match="a label may have 1,000 characters"):
            data_of(source)
    with pytest.raises(InputError, match="2,000,000 values"):
        data_of(table | {"label_separator": ";"})


def nested(depth):
    return [nested(depth - 1)] if depth else "a"


def test_long_texts_in_a_python_list_are_within_the_limits(tmp_path):
    source = saved(
        tmp_path, "pandas.csv", [{"messages": [{"role": "assistant", "content": 'it\'s, "a"\n' * 50_000}]}]
    )
    assert data_of(source).train.size == 1


def repeated_rows(file):
    column = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["a" * 100_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), file, compression="zstd", store_schema=False)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", repeated_rows),
        (
            "a.arrow",
            lambda f: pyarrow.feather.write_feather(pyarrow.table({"text": ["a" * 4_000_000]}), f, "zstd"),
        ),
        ("a.jsonl.gz", lambda f: f.write_bytes(gzip.compress(b"\n" * 20_000_000))),
        ("a.npz", lambda f: np.savez_compressed(f, x=np.zeros(1_000_000))),
        (
            "images-ubyte.gz",
            lambda f: f.write_bytes(gzip.compress(struct.pack(">4B2I", 0, 0, 8, 2, 1 << 16, 1 << 16))),
        ),
    ],
)
def test_a_small_file_that_unpacks_to_far_more_is_refused(tmp_path, monkeypatch, name, write):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    write(tmp_path / name)
    (tmp_path / "labels-ubyte").touch()
    with pytest.raises(InputError, match=r"too large: .* unpack to"):
        data_of(tmp_path / name)


@pytest.mark.parametrize("size", [(13_000, 13_000), (1, 5_000)])
def test_an_oversized_image_is_refused_by_its_header(size):
    with pytest.raises(InputError, match="the image is too large"):
        open_image(b"P5 %d %d 255\n" % size, "a")


@pytest.mark.parametrize("nested", [False, True])
def test_a_parquet_dictionary_is_measured_by_its_use_before_any_row_is_read(tmp_path, monkeypatch, nested):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    entries = ["short", np.random.RandomState(0).bytes(5_000).hex()]  # which hardly compresses

    def first_row(uses):
        column = pyarrow.DictionaryArray.from_arrays([0] * (5_000 - uses) + [1] * uses, entries)
        if nested:
            turns = pyarrow.StructArray.from_arrays([column], ["content"])
            column = pyarrow.ListArray.from_arrays(list(range(5_001)), turns)
        file = tmp_path / f"{uses}.parquet"
        pyarrow.parquet.write_table(pyarrow.table({"text": column}), file, store_schema=False)
        reader, files = find_reader(FileSource(path=str(file)), "data.train")
        return next(reader.records(files))

    assert "short" in str(first_row(uses=1).fields)
    with pytest.raises(InputError, match=r"too large: .* unpack to at least 40,005,000"):
        first_row(uses=4_000)
