"""The same conversations train to the same weights, whatever their layout and format."""

from tests.support.formats import saved
from tests.support.oracle import assert_weights
from tests.support.tiny_hf import save_gpt, sentences

ALPACA = [
    {"instruction": f'{ask}, "please"', "input": extra if number % 2 else "", "output": f"{answer};\nend"}
    for number, (ask, extra, answer) in enumerate(
        zip(*(sentences(8, seed) for seed in range(3)), strict=True)
    )
]
TURNS = [(row["instruction"] + "\n\n" * bool(row["input"]) + row["input"], row["output"]) for row in ALPACA]
MESSAGES = [
    {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in TURNS
]
SHAREGPT = [{"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]} for a, b in TURNS]
SOURCES = [
    ("a.jsonl", MESSAGES),
    ("a.json", SHAREGPT),
    ("a.json", ALPACA),
    ("a.csv", ALPACA),
    ("a.csv", MESSAGES),
    ("a.parquet", SHAREGPT),
    ("a.parquet", ALPACA),
    ("saved", MESSAGES),
]


def test_messages_sharegpt_and_alpaca_give_the_same_weights_in_every_format(pool, tmp_path):
    model = save_gpt(tmp_path / "model")

    def trained(number, name, records):
        (folder := tmp_path / str(number)).mkdir()
        config = {
            "model": {"hf": model},
            "data": {"train": saved(folder, name, records)},
            "optimizer": {"lr": 1e-2},
            "train": {"epochs": 1, "batch_size": 4},
            "precision": {"mode": "fp32"},
            "distributed": {"workers": 1},
        }
        return pool.train(config, folder / "run").weights()

    first, *others = (trained(number, *source) for number, source in enumerate(SOURCES))
    for weights in others:
        assert_weights(weights, first, tolerance=0)
    changed = trained("other", "a.json", [row | {"input": ""} for row in ALPACA])
    assert any(not changed[name].equal(first[name]) for name in first)
