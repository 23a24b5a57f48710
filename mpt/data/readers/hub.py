"""A data set on the Hugging Face Hub, which `datasets` downloads into its own cache."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mpt.data.readers.arrow import BATCH_ROWS, ArrowReader
from mpt.data.readers.base import OnRead, Record
from mpt.data.records.kinds import BadRecord
from mpt.errors import InputError
from mpt.extras import require


class HubReader(ArrowReader):
    name = "hub"
    title = "a hub data set"
    pattern = re.compile("(?!)")  # chosen by the key `hf`
    keys = ArrowReader.keys | {"subset", "revision"}
    _dataset: Any

    def select(self, found: Sequence[Path]) -> list[Path]:
        datasets, source = require("datasets", "hf", f"{self.key}.hf"), self.source
        try:
            loaded = datasets.load_dataset(
                source.hf, source.subset, split=source.split, revision=source.revision
            )
        except Exception as error:  # the hub's client and each of the library's builders raise their own
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise InputError(
                f"{self.key}: cannot load the data set {source.hf}: {error}{cause}\n"
                f"Check `hf`, `subset` and `split`. For files on this machine, use {self.key}.path."
            ) from None
        self.split = source.split
        self._dataset = loaded if source.split else loaded[self.choose_split(list(loaded))]
        return [Path(entry["filename"]) for entry in self._dataset.cache_files]

    def records(self, files: Sequence[Path], on_read: OnRead = lambda _: None) -> Iterator[Record]:
        """Through the data set and not its files, since a split such as `train[:1000]` is a part of them."""
        folder = Path(self.source.origin)
        number, size = 0, sum(file.stat().st_size for file in files)
        for batch in self._dataset.with_format("arrow").iter(BATCH_ROWS):
            try:
                for fields in self.rows(batch):
                    number += 1
                    yield Record(fields, f"{self.source.origin}, row {number}", folder)
            except BadRecord as fault:
                raise InputError(f"{self.source.origin}, row {number + 1}: this record {fault}.") from None
            on_read(size * batch.num_rows // len(self._dataset))
