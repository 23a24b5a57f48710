"""Does reading ten times the rows, or the images, take ten times as long and the same memory?

    python benchmarks/readers.py [--rows 100000] [--images 1000] [--formats csv parquet ...] [--folder DIR]

Each source is prepared for training in a new process with an empty cache. Rows are labelled texts of about
150 characters, made into byte tokens. A mix has them in three formats at 2:1:1, and its first epoch's
order is drawn too. Images are JPEGs of 320 by 240 pixels, which are checked and then
decoded once each, as an epoch would. Files that are already in --folder are used again.
"""

import argparse
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table

FORMATS = ("csv", "jsonl", "parquet", "datasets", "mix", "images")
MIX = {"a.jsonl": 2, "b.csv": 1, "c.parquet": 1}
WORDS = ["the", "plot", "was", "thin", "but,", "acting", "carried", "every", '"scene"', "slowly", "home"]


def write_rows(path: Path, count: int) -> None:
    import datasets
    import numpy as np
    import pyarrow.csv
    import pyarrow.parquet

    draw = np.random.default_rng(0)
    texts = [" ".join(draw.choice(WORDS, 25)) for _ in range(1000)]
    table = pyarrow.table(
        {
            "id": range(count),
            "text": [f"{row} {texts[row % 1000]}" for row in range(count)],
            "label": draw.choice(["bad", "good"], count),
        }
    )
    datasets.disable_progress_bars()
    if path.suffix == ".mix":
        path.mkdir()
        for name in MIX:
            write_rows(path / name, count // len(MIX))
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=count)  # the hardest case for memory
    elif path.suffix == ".jsonl":
        datasets.Dataset(table).to_json(path)
    else:
        datasets.Dataset(table).save_to_disk(path)


def write_images(folder: Path, count: int) -> None:
    import numpy as np
    from PIL import Image

    patches = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(patches).resize((320, 240)).save(photo := io.BytesIO(), "JPEG")
    for number in range(count):
        (file := folder / f"class-{number % 10}" / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(photo.getvalue())


def prepare(path: Path) -> None:
    from mpt.config import FileSource, parse_config
    from mpt.data.images.store import store_images
    from mpt.data.loading.order import SampleOrder
    from mpt.data.record_set import RecordSet
    from mpt.tasks.build import build_data

    if path.suffix == ".images":
        store = store_images(RecordSet.find(FileSource(path=str(path)), "data.train"))
        for index in range(len(store)):
            store.image(index)
    elif path.suffix == ".mix":
        sources = [{"path": str(path / name), "weight": weight} for name, weight in MIX.items()]
        data = build_data(parse_config({"model": "torch.nn:Identity", "data": {"train": sources}}, path))
        order = SampleOrder(
            data.train.size, 16, seed=0, shuffle=True, drop_last=False, weights=data.sample_weights
        )
        data.train.fetch(order.batch(0), 0)
    else:
        build_data(parse_config({"model": "torch.nn:Identity", "data": {"train": str(path)}}, path.parent))


def measure(tiny: Path, path: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB. `tiny` takes the imports out of the timing."""
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        os.environ["MPT_CACHE_DIR"] = cache
        prepare(tiny)
        start = time.perf_counter()
        prepare(path)
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--folder", type=Path, help="where to keep the files")
    options = parser.parse_args()
    table = Table(
        "format", "samples", "seconds", "peak MB", "ten times", "seconds", "peak MB", "time each", "memory"
    )
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, fresh:
        for name in options.formats:
            write, count = (write_images, options.images) if name == "images" else (write_rows, options.rows)
            paths = {
                n: (options.folder or Path(scratch)).absolute() / f"{n}.{name}"
                for n in (20, count, 10 * count)
            }
            for size, path in paths.items():
                if not path.exists():
                    fresh.submit(write, path, size).result()
            small, large = (fresh.submit(measure, paths[20], paths[n]).result() for n in (count, 10 * count))
            table.add_row(
                name,
                *(f"{count:,}", f"{small[0]:.1f}", f"{small[1]:.0f}"),
                *(f"{10 * count:,}", f"{large[0]:.1f}", f"{large[1]:.0f}"),
                *(f"{large[0] / small[0] / 10:.2f}×", f"{large[1] / small[1]:.2f}×"),
            )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
