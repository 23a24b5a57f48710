"""`mpt eval`, `predict` and `chat` on a vision-language run, with a base in nf4."""

import pytest

from tests.support import tiny_vlms
from tests.support.tiny_hf import write_records

pytest.importorskip("transformers")
pytest.importorskip("bitsandbytes")


def said(*lines):
    return [{"role": ("user", "assistant")[at % 2], "content": line} for at, line in enumerate(lines)]


def test_the_commands_take_pictures(mpt, train, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    names = [tiny_vlms.save_picture(tmp_path / f"{seed}.png", seed) for seed in (0, 1)]
    records = [
        {"messages": said("<image>what?", answer), "images": [name]}
        for name, answer in zip(names, ("cat", "dog"), strict=True)
    ]
    source = write_records(tmp_path / "a.jsonl", records)
    model = {"hf": tiny_vlms.save_vlm("llava", tmp_path / "base"), "lora": {}, "quantize": "nf4"}
    run = train(model, {"train": source, "val": source}, steps=40).folder
    assert mpt.rows("eval", run, "--json")[0]["val_accuracy"] == 1

    stored = [
        {"prompt": "what?", "images": [{"bytes": (tmp_path / n).read_bytes(), "path": n}]} for n in names
    ]
    parquet.write_table(arrow.Table.from_pylist(stored), tmp_path / "b.parquet")
    for file in ("a.jsonl", "b.parquet"):
        rows = mpt.rows("predict", run, tmp_path / file)
        assert [(row["images"], row["prediction"]) for row in rows] == [
            (["0.png"], "cat"),
            (["1.png"], "dog"),
        ]

    later = {"messages": said("<image>what?", "dog", "<image>and this?"), "images": names[::-1]}
    write_records(tmp_path / "c.jsonl", [later])
    [second] = mpt.rows("predict", run, tmp_path / "c.jsonl", "--max-new-tokens", 5)
    typed = f"what?\n/image {tmp_path / '0.png'}\nand this?\n"
    answers = mpt("chat", run, "--image", tmp_path / "1.png", "--max-new-tokens", 5, typed=typed)
    assert answers == f"dog\n{second['prediction']}\n"
    mpt.refuses("not an image that Pillow reads", "chat", run, "--image", tmp_path / "a.jsonl")
