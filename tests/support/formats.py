"""Records saved in each format by the library that people use for it."""

import csv
import json


def save_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def save_json(path, records):
    path.write_text(json.dumps(records, indent=1))


def save_csv(path, records, spell=json.dumps):
    with path.open("w", newline="", encoding="utf-8") as file:
        names = dict.fromkeys(name for record in records for name in record)
        table = csv.DictWriter(file, names, delimiter="\t" if path.suffix == ".tsv" else ",")
        table.writeheader()
        for record in records:
            table.writerow({k: spell(v) if isinstance(v, list | dict) else v for k, v in record.items()})


def arrow_table(records):
    import pyarrow

    names = dict.fromkeys(name for record in records for name in record)
    return pyarrow.table({name: [record.get(name) for record in records] for name in names})


def save_parquet(path, records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(arrow_table(records), path, row_group_size=2)


def save_dataset(path, records):
    import datasets

    datasets.Dataset(arrow_table(records)).save_to_disk(path)


SAVERS = {
    "a.jsonl": save_jsonl,
    "a.json": save_json,
    "a.csv": save_csv,
    "a.tsv": save_csv,
    "pandas.csv": lambda path, records: save_csv(path, records, repr),
    "a.parquet": save_parquet,
    "saved": save_dataset,
}


def saved(folder, name, records):
    SAVERS[name](folder / name, records)
    return {"path": str(folder / name)}
