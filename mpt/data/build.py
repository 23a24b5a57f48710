"""From the config's `data` section to a training and a validation source."""

import os
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpt.config import Config, FileSource, Target
from mpt.config.targets import call_target, load_target
from mpt.data.collate import PadTokens, stack
from mpt.data.datasets import DatasetSource, Rows
from mpt.data.from_files import FileOpener
from mpt.data.from_targets import source_of
from mpt.data.pretrained import Pretrained
from mpt.data.seeding import seed_like_a_script
from mpt.data.source import Source, Subset
from mpt.errors import InputError, MptError
from mpt.runs.events import Note


@dataclass(frozen=True)
class Data:
    train: Source
    val: Source | None
    notes: list[Note]
    fingerprint: dict[str, Any]  # the same on every host and at every resume, if the data is
    task: str  # causal-lm, classification, or auto where neither the config nor the data says
    class_names: list[str] | None  # this and the next two are known for file sources only
    vocabulary: int | None
    max_length: int | None
    pretrained: Pretrained | None


def build_data(config: Config) -> Data:
    settings = config.data
    pretrained = _find_pretrained(config)
    files = FileOpener(config, pretrained)
    val_collate = settings.val_collate or settings.collate
    train = _open(settings.train, settings.collate, "data.train", files)
    val = None
    if settings.val is not None:
        val = _open(settings.val, val_collate, "data.val", files)
    elif settings.val_fraction:
        same = val_collate == settings.collate
        whole = train if same else _open(settings.train, val_collate, "data.train", files)
        kept, held = _hold_out(train.size, settings.val_fraction)
        train, val = Subset(train, kept), Subset(whole, held)
    if train.size is None and config.train.steps is None:
        raise InputError("data.train is a stream, which has no epochs. Set train.steps.")
    _refuse_idle_keys(config, files, val)
    if settings.chat_template is not None and not files.has_chats:
        message = (
            "data.chat_template is exported, but does nothing to training: no file has records of messages."
        )
        files.notes.append(Note(severity="warning", code="idle-chat-template", message=message))
    fingerprint = {
        "train_samples": train.size,
        "train_content": _digest(train, "data.train"),
        "val_samples": val and val.size,
        "val_content": val and _digest(val, "data.val"),
    }
    class_names = files.classes.names if files.classes else None
    if config.model.name == "gpt" and train.in_memory and files.vocabulary is None:
        train.tokens_per_sample = len(train.fetch(np.arange(1), 0)[0][0])
    return Data(
        train,
        val,
        files.notes,
        fingerprint,
        files.task,
        class_names,
        files.vocabulary,
        files.max_length,
        pretrained,
    )


def _find_pretrained(config: Config) -> Pretrained | None:
    model, template = config.model, config.data.chat_template
    if model.hf is None:
        return None
    pretrained = Pretrained.find(model.hf, model.revision, model.trust_remote_code)
    if template is not None:
        pretrained.tokenizer.chat_template = (
            template if "{" in template else _read_template(config.workdir / template)
        )
    return pretrained


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.chat_template is neither a Jinja template nor a readable file: {error}"
        ) from None


def _open(given: Target | FileSource, collate: Target | None, key: str, files: FileOpener) -> Source:
    config = files.config
    function = None if collate is None else load_target(collate, "data.collate")
    dataset: Any = given
    if isinstance(given, Target):
        # Every call starts from the same seed, so a random_split agrees across workers and across keys.
        seed_like_a_script(config.seed)
        dataset = call_target(given, key)
    if isinstance(dataset, str | os.PathLike):
        dataset = FileSource.model_validate({"path": str(config.workdir / dataset)})
    source: Source
    if isinstance(dataset, FileSource):
        source = opened = files.open(dataset, key)
        if function is not None:
            source = DatasetSource(Rows(opened), function, config.seed)
            source.lengths, source.tokens_per_sample = opened.lengths, opened.tokens_per_sample
    else:
        default = PadTokens(files.pretrained.pad_id, config.step is not None) if files.pretrained else stack
        source = source_of(dataset, function or default, key, config.seed, config.train.batch_size)
    if source.size == 0:
        raise InputError(f"{key}: the dataset is empty.")
    return source


def _hold_out(size: int | None, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    if size is None:
        raise InputError("data.val_fraction cannot split a stream. Give data.val.")
    count = max(1, round(size * fraction))
    if count >= size:
        raise InputError(f"data.val_fraction: {fraction} of {size} samples leaves none to train on.")
    # Not the run's seed, so that runs with different seeds are scored on the same samples. RandomState,
    # unlike Generator, promises the same numbers in every NumPy version.
    order = np.random.RandomState(0).permutation(size)
    return np.sort(order[count:]), np.sort(order[:count])


def _refuse_idle_keys(config: Config, files: FileOpener, val: Source | None) -> None:
    settings = config.data
    if settings.val_collate is not None and val is None:
        raise InputError("data.val_collate does nothing without data.val or data.val_fraction.")
    if settings.chat_template is not None and files.pretrained is None:
        raise InputError("data.chat_template does nothing without model.hf.")
    if files.vocabulary is None and (settings.max_length is not None or settings.train_on != "assistant"):
        key = "max_length" if settings.max_length is not None else "train_on"
        raise InputError(f"data.{key} does nothing here: it applies to text and JSON files only.")


def _digest(source: Source, key: str) -> str | None:
    """This is the first call into a user's dataset, so a failure here is bad input."""
    try:
        return source.digest()
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except MptError:
        raise
    except Exception as error:
        package = str(Path(__file__).parent) + os.sep
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(package)]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise InputError(f"{key}: reading a sample failed\n{''.join(lines).rstrip()}") from error
