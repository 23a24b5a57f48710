"""A classifier's confusion matrix, as the rows of a table."""

from collections.abc import Iterator
from typing import Any

from mpt.runs.events import Confusion


def confusion_rows(confusion: Confusion) -> Iterator[dict[str, Any]]:
    """For each true class, its counts with their share of the row, and its precision, recall and F1."""
    for index, (name, counts) in enumerate(zip(confusion.classes, confusion.counts, strict=True)):
        right, true, predicted = counts[index], sum(counts), sum(row[index] for row in confusion.counts)
        ratios = ((right, predicted), (right, true), (2 * right, true + predicted))
        yield {
            "name": name,
            "cells": [
                (count, round(100 * count / max(true, 1)), at == index) for at, count in enumerate(counts)
            ],
            "scores": [f"{part / whole:.2f}" if whole else "–" for part, whole in ratios],
        }
