"""Keeping validation apart from training: the split of `data.val_fraction`, and copies across the two."""

from collections.abc import Sequence

import numpy as np

from mpt.data.source import Source
from mpt.data.text.packing import PackedSource, Passages
from mpt.errors import InputError
from mpt.runs.events import Note

FORMAT_REPEATS = 10  # a line that comes this many times as often as a usual one may be the text's format
SENTENCE_TOKENS, SENTENCE_BYTES = 12, 48  # such a line is not short, however long the others are
INCIDENTAL_SHARE = 0.25  # how much of a held-out sample may be repeated lines, if nearly all have some
PIECES_HELD = 32  # packed records are cut, if whole ones would give validation fewer passages than this


def hold_out(sources: Sequence[Source], fraction: float, together: bool) -> tuple[list[Source], np.ndarray]:
    """Return the sources, and whether each of their samples, in a row, is held out.

    With `together`, copies stay on one side. For that, a source of packed text may come back packed anew.
    """
    if any(source.size is None for source in sources):
        raise InputError("data.val_fraction cannot split a stream. Give data.val.")
    marks = _filled([source.find_marks() if together else None for source in sources], sources)
    packed = {at: source for at, source in enumerate(sources) if isinstance(source, PackedSource)}
    barred = [np.zeros(len(own), bool) for own in marks]
    if together and packed:
        passages = {at: source.passages() for at, source in packed.items()}
        has_content = {at: _has_content(passages[at], source) for at, source in packed.items()}
        repeated = _repeated(passages, has_content, marks)
        for at, source in packed.items():
            shares = source.shares(passages[at], repeated[at])
            content = source.shares(passages[at], has_content[at])
            # Code repeats a line here and there, and would be torn apart to no purpose.
            is_common = source.has_lines and (shares == 0).mean() < 2 * fraction
            barred[at] = shares > (INCIDENTAL_SHARE * content if is_common else 0)
        # Running text reads on from line to line, so it stays as it is while enough samples have no copy.
        if any(
            barred[at].any() and not (source.has_lines and (~barred[at]).mean() >= 2 * fraction)
            for at, source in packed.items()
        ):
            return _repack(sources, packed, passages, marks, fraction)
    free = ~np.concatenate(barred)
    held = np.zeros(len(free), bool)
    held[free] = _choose(np.concatenate(marks)[free], _count(len(free), fraction))
    return list(sources), held


def _filled(marks: Sequence[np.ndarray | None], sources: Sequence[Source]) -> list[np.ndarray]:
    """Give each sample that has no mark one of its own."""
    return [
        np.arange(source.size or 0, dtype=np.uint64) + np.uint64(at << 40) if own is None else own
        for at, (source, own) in enumerate(zip(sources, marks, strict=True))
    ]


def _count(size: int, fraction: float) -> int:
    if (count := max(1, round(size * fraction))) >= size:
        raise InputError(f"data.val_fraction: {fraction} of {size} samples leaves none to train on.")
    return count


def _choose(marks: np.ndarray, count: int) -> np.ndarray:
    """Return whether each sample is among the `count` or so that are held out. Equal marks stay together."""
    # Not the run's seed, so that runs with different seeds are scored on the same samples. RandomState,
    # unlike Generator, promises the same numbers in every NumPy version.
    order = np.random.RandomState(0).permutation(len(marks))
    _, firsts, groups, sizes = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) in (1, len(marks)):
        return np.isin(np.arange(len(marks)), order[:count])
    # A group of copies comes where its first sample does, so that its size does not make it likelier.
    queue = groups[order[firsts[groups[order]] == order]]
    queue = queue[sizes[queue] <= max(count, sizes.min())][: len(sizes) - 1]
    return np.isin(groups, queue[: 1 + np.abs(np.cumsum(sizes[queue]) - count).argmin()])


def _has_content(passages: Passages, source: PackedSource) -> np.ndarray:
    """Return which passages can be copies: all records, and the lines that are neither short nor format.

    A heading such as `### Response:` belongs on both sides.
    """
    if not source.has_lines:
        return np.ones(len(passages.ends), bool)
    _, firsts, groups, counts = np.unique(
        passages.marks, return_index=True, return_inverse=True, return_counts=True
    )
    lengths = passages.lengths[firsts]
    least = min(np.median(lengths) / 2, SENTENCE_TOKENS if source.named else SENTENCE_BYTES)
    long = (lengths >= least) & (lengths >= min(2, lengths.max()))
    usual = max(FORMAT_REPEATS * np.median(counts[long]), (source.size or 0) / FORMAT_REPEATS)
    return (long & (counts <= usual))[groups]


def _repeated(
    passages: dict[int, Passages], content: dict[int, np.ndarray], marks: Sequence[np.ndarray]
) -> dict[int, np.ndarray]:
    """Return which passages of each packed source have a copy in any source."""
    every = np.concatenate(
        [passages[at].marks[content[at]] if at in passages else own for at, own in enumerate(marks)]
    )
    every.sort()
    twice = np.unique(every[1:][every[1:] == every[:-1]])
    return {at: content[at] & np.isin(own.marks, twice) for at, own in passages.items()}


def _repack(
    sources: Sequence[Source],
    packed: dict[int, PackedSource],
    passages: dict[int, Passages],
    marks: Sequence[np.ndarray],
    fraction: float,
) -> tuple[list[Source], np.ndarray]:
    """Split the passages as samples are split, and then pack each side."""
    window = max(source.window for source in packed.values())
    held_tokens = int(fraction * sum(source.store.summary.tokens for source in packed.values()))
    passages = {at: own.cut_to(max(window, held_tokens // PIECES_HELD)) for at, own in passages.items()}
    keys = [passages[at].marks if at in packed else own for at, own in enumerate(marks)]
    if plain := [at for at, source in packed.items() if source.has_lines]:
        stretches = _stretches(
            np.concatenate([passages[at].marks for at in plain]),
            np.concatenate([passages[at].lengths for at in plain]),
            np.concatenate([_has_content(passages[at], packed[at]) for at in plain]),
            window,
            fraction,
        )
        for at, own in zip(plain, _divided(stretches, [keys[at] for at in plain]), strict=True):
            keys[at] = own
    every = np.concatenate(keys)
    sources, held = list(sources), _divided(_choose(every, _count(len(every), fraction)), keys)
    for at, source in packed.items():
        sources[at] = anew = source.repacked(passages[at], held[at])
        held[at] = np.arange(anew.size or 0) >= anew.first_held
    if (chosen := np.concatenate(held)).all() or not chosen.any():
        raise InputError("data.val_fraction: the text is too short to split. Give data.val.")
    return sources, chosen


def _stretches(
    marks: np.ndarray, lengths: np.ndarray, content: np.ndarray, window: int, fraction: float
) -> np.ndarray:
    """Return a mark for each line, which it shares with its copies and with its neighbours in the text.

    The text without its copies is cut into stretches of up to a sample's length. A copy belongs to its
    first line's stretch, and a line without content to that of the line before.
    """
    marks, lengths = marks[content], lengths[content]
    _, firsts, groups = np.unique(marks, return_index=True, return_inverse=True)
    new = np.where(firsts[groups] == np.arange(len(marks)), lengths, 0)
    numbers = (np.cumsum(new) - new) // max(1, min(window, int(fraction * new.sum()) // 2))
    return marks[numbers.searchsorted(numbers)][firsts[groups]][np.maximum(np.cumsum(content) - 1, 0)]


def _divided(whole: np.ndarray, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    return np.split(whole, np.cumsum([len(each) for each in like])[:-1])


def overlap_notes(train: Sequence[Source], val: Sequence[Source]) -> list[Note]:
    """Say how much of the validation sources is a copy of the training sources, if any is."""
    if not len(held := _known_marks(val)):
        return []
    copies = np.flatnonzero(np.isin(held, _known_marks(train)))
    many, is_packed = len(copies) > 0.01 * len(held), any(isinstance(each, PackedSource) for each in val)
    if not len(copies) or (is_packed and not many):  # any two texts share a few lines
        return []
    what, first = "records or lines" if is_packed else "samples", ""
    if not is_packed and len(held) == sum(source.size or 0 for source in val):
        first = f" The first is sample {copies[0]}."
    message = (
        f"{len(copies):,} of {len(held):,} validation {what} are copies of training {what}, so the "
        f"validation metrics are too good.{first} Remove them from one side."
    )
    return [Note(severity="warning" if many else "info", code="validation-copies", message=message)]


def _known_marks(sources: Sequence[Source]) -> np.ndarray:
    known = [np.empty(0, np.uint64)]
    for source in sources:
        if isinstance(source, PackedSource):
            passages = source.passages()
            known.append(passages.marks[_has_content(passages, source)])
        elif (marks := source.marks()) is not None:
            known.append(marks)
    return np.concatenate(known)
