import datasets
import pyarrow.parquet
import pytest

from mpt.config import load_config
from mpt.errors import InputError
from mpt.tasks.build import build_data
from tests.support.building import data_of, whole
from tests.support.formats import arrow_table, save_csv, save_parquet

RECORDS = [{"text": f"text {number}", "label": number % 2} for number in range(6)]
FEATURES = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"]))


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def texts(source):
    return [bytes(row).decode() for row in whole(source)[0].tolist()]


def test_a_saved_folder_gives_its_splits_and_keeps_its_class_order(tmp_path):
    rows = datasets.Dataset.from_list(RECORDS, FEATURES)
    splits = datasets.DatasetDict(train=rows.select([3, 0, 1]), test=rows.select([4, 5]))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})
    source = {"path": str(tmp_path / "saved")}
    data = data_of(source, data={"val": source})
    assert (texts(data.train), texts(data.val)) == (["text 3", "text 0", "text 1"], ["text 4", "text 5"])
    assert (data.class_names, whole(data.train)[1].tolist()) == (["yes", "no"], [1, 0, 1])
    assert "the split test of saved" in data.readings[1].message
    with pytest.raises(InputError, match=r'no split "dev"\. Set data\.train\.split to one of train, test'):
        data_of(source | {"split": "dev"})


def test_a_hub_data_set_is_loaded_by_split_and_slice(tmp_path):
    (folder := tmp_path / "reviews").mkdir()
    save_csv(folder / "train.csv", RECORDS[:4])
    save_csv(folder / "validation.csv", RECORDS[4:])
    (config := tmp_path / "train.yaml").write_text(
        "model: gpt\ndata: {train: {hf: reviews}, val: {hf: reviews}}"
    )
    data = build_data(load_config(config, ["data.train.split='train[1:3]'"]))
    assert (texts(data.train), texts(data.val)) == (["text 1", "text 2"], ["text 4", "text 5"])
    assert build_data(load_config(config)).train.size == 4
    with pytest.raises(InputError, match=r"cannot load the data set .*reviews: .*nope"):
        build_data(load_config(config, ["data.train.split=nope"]))


def test_a_folder_of_shards_is_read_in_order_and_a_bad_row_is_named(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    (folder / "README.md").write_text("About")
    save_parquet(folder / "part-1.parquet", RECORDS[3:])
    save_parquet(folder / "part-0.parquet", RECORDS[:3])
    assert texts(data_of(folder).train) == [record["text"] for record in RECORDS]
    save_parquet(folder / "part-1.parquet", [*RECORDS[:2], {"text": "a", "label": None}])
    with pytest.raises(InputError, match=r'part-1\.parquet, row 3: the field "label" must be .* not null'):
        data_of(folder)


def test_a_column_that_lies_in_the_names_of_partition_folders_is_read(tmp_path):
    table = arrow_table([{"text": "ab", "label": label} for label in ("not bad", "bad")])
    pyarrow.parquet.write_to_dataset(table, tmp_path / "parts", partition_cols=["label"])
    assert data_of(tmp_path / "parts").class_names == ["bad", "not bad"]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_file_cut_short_is_refused(tmp_path, name):
    rows = datasets.Dataset.from_list(RECORDS)
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "saved" / "a.parquet")
    content = next((tmp_path / "saved").glob(f"*{name[1:]}")).read_bytes()
    (tmp_path / name).write_bytes(content)
    assert data_of(tmp_path / name).train.size == 6
    (tmp_path / name).write_bytes(content[:-40])
    with pytest.raises(InputError, match=rf"{name}: truncated"):
        data_of(tmp_path / name)
