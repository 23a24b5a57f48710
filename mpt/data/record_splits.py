"""Finding the fields that say which split each record belongs to."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from mpt.data.readers.base import NEW_WORD, SPLIT, TRAINING_SPLITS, Record, split_named
from mpt.data.records.fields import folded
from mpt.data.records.limits import MAX_COLUMNS
from mpt.errors import InputError
from mpt.runs.units import listed

HEAD_RECORDS = 256  # a field that is filled for so long without naming a split is given up
MOST_SPLITS = 20
NAME_CHARACTERS = 40
FLAG = re.compile(rf"((?:is|in|for)[-_ ])?{SPLIT.pattern}")
YES, NO = ("true", "1", "1.0", "yes", "y"), ("false", "0", "0.0", "no", "n")
# Under any other name, train and test may be a record's topic or origin, so the source must say.
USUAL_NAMES = {"set", "subset", "dataset", "partition", "usage", "fold", "phase", "stage"}
USUAL_NAMES |= {"data_split", "data_type", "dataset_split", "split_name"}
EVERYDAY = ("valid", "dev", "eval")  # these may as well speak of a record's quality or origin

Splits = dict[str, dict[str, int]]  # for each field, how many records it puts in each split, or in none ("")


def count_splits(parts: Iterable[Iterable[Record]], read: Collection[str], same_fields: bool) -> Splits:
    """Count the values of the fields that may name splits. Those named in `read` are never among them.

    With `same_fields`, a part's later records bring no new field, so it is seldom read to its end.
    """
    counts: dict[str, Counter[str]] = {}
    closed, total = set[str](), 0
    for part in parts:
        for record in part:
            total += 1
            for key in record.fields.keys() - closed:
                split = _split_in(record.fields, key)
                if split is not None and folded(key) not in read:
                    counts.setdefault(key, Counter()).update([split] if split else ())
                    if len(counts[key]) <= MOST_SPLITS or folded(key) == "split":
                        continue
                counts.pop(key, None)
                closed.add(key)
            if total % HEAD_RECORDS == 0:
                closed.update(key for key, found in counts.items() if not _may_name_splits(key, found))
                counts = {key: found for key, found in counts.items() if key not in closed}
                if (same_fields and not counts) or len(closed) + len(counts) > MAX_COLUMNS:
                    break
    return {key: {**found, "": total - found.total()} for key, found in sorted(counts.items())}


def split_fields(counts: Splits, key: str, asked: bool, only_sure: bool) -> list[str]:
    """Return the fields that name the records' splits. `asked` says that the source `key` sets `split`."""
    # Beside a field called split, or in a file that is one, other fields only say where a record came from.
    named = {field: found for field, found in counts.items() if folded(field) == "split" and len(found) > 1}
    signs = {field: _sign(field, found, asked) for field, found in (named or counts).items()}
    signs = {field: sign for field, sign in signs.items() if sign == "sure" or (sign and not only_sure)}
    if len(signs) > 1 and not all(map(_flag, signs)):
        raise InputError(
            f"{key}: each of the fields {listed(list(signs))} may name the records' splits. "
            f"List all but the right one in {key}.ignore."
        )
    for field, sign in signs.items():
        if sign == "doubtful" and not asked:
            names = listed(splits_in(counts, [field]))
            raise InputError(
                f'{key}: the field "{field}" may divide the records into splits ({names}). If it does, set '
                f"{key}.split to the one to read. If not, set {key}.ignore: [{field}]."
            )
    return list(signs)


def splits_in(counts: Splits, fields: Iterable[str]) -> list[str]:
    """Return the splits that these fields put any record in."""
    return sorted({name or "train" for field in fields for name, count in counts[field].items() if count})


def split_of(record: Record, fields: Sequence[str]) -> str:
    """Return a record's split. One that names none is for training."""
    splits = (_split_in(record.fields, field) for field in fields)
    return next((split for split in splits if split and split != "train"), "train")


def _sign(field: str, counts: Mapping[str, int], asked: bool) -> Literal["sure", "doubtful"] | None:
    """Return how surely a field's values are splits, or None if they are not."""
    values = {"train" if name in TRAINING_SPLITS else name for name in counts if name}
    named = set(map(split_named, values))
    several = len(values | ({"train"} if counts[""] else set())) > 1
    if folded(field) == "split":
        return "sure" if values and (asked or (several and any(named))) else None
    if not several or named <= {None, "train"}:
        return None
    if flag := _flag(field):  # code may be a test, and a record valid
        if flag[1] and flag[2] == "train":
            return "sure"
        return "doubtful" if flag[1] or flag[2] not in EVERYDAY else None
    plain = set(filter(SPLIT.fullmatch, values))
    if folded(field) not in USUAL_NAMES:
        is_rare = sum(count for name, count in counts.items() if name) < 0.02 * sum(counts.values())
        has_train = "train" in plain or (counts[""] and plain.difference(EVERYDAY) and not is_rare)
        return "doubtful" if plain == values and has_train else None
    if "train" not in named:  # such as `test` in some records, and nothing in the others
        return "doubtful" if counts[""] and plain == values and plain.difference(EVERYDAY) else None
    if None in named:  # such as train, test and extra, but not train, bus and test tube
        return "doubtful" if "train" in plain and len(plain) > 1 else None
    return "sure"


def _may_name_splits(field: str, values: Collection[str]) -> bool:
    return not values or folded(field) == "split" or any(map(split_named, values))


def _split_in(fields: Mapping[str, Any], key: str) -> str | None:
    """Return the split that a field gives: "" if it is blank, and None if its value cannot be one."""
    if (value := fields.get(key)) is None:
        return ""
    if folded(key) != "split" and (
        not isinstance(value, str | int | float) or len(str(value)) > NAME_CHARACTERS
    ):
        return None
    return _split_called(str(value), key)


@functools.lru_cache(4096)  # it is asked for every record
def _split_called(value: str, key: str) -> str | None:
    value = unicodedata.normalize("NFKC", value)
    name = folded(value if folded(key) == "split" else NEW_WORD.sub("_", value)).rstrip(".")
    if name and (flag := _flag(key)):
        if name in NO:
            return "test" if flag[2] == "train" else "train"
        return split_named(flag[2] if name in YES else name)
    return split_named(name) if SPLIT.fullmatch(name) else name


def _flag(key: str) -> re.Match[str] | None:
    """Match the name of a field that says yes or no to one split, such as `is_test`."""
    return FLAG.fullmatch(folded(NEW_WORD.sub("_", key)))
