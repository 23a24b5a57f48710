"""`mpt init`: a starter project."""

import contextlib
import enum
import os
import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

TEMPLATES = Path(__file__).parents[1] / "templates"


class Template(enum.StrEnum):
    OWN_MODEL = "own-model"
    IMAGE_CLASSIFIER = "image-classifier"
    LANGUAGE_MODEL = "language-model"
    CAUSAL_LM = "causal-lm"
    CLASSIFICATION = "classification"
    TEXT_PAIRS = "text-pairs"
    REGRESSION = "regression"
    MULTI_LABEL = "multi-label"
    TOKEN_CLASSIFICATION = "token-classification"
    SEQ2SEQ = "seq2seq"
    IMAGE_CLASSIFICATION = "image-classification"
    VISION_LANGUAGE = "vision-language"
    DPO = "dpo"
    EMBEDDING = "embedding"


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder to create the project in.")
    ] = Path("."),
    template: Annotated[
        Template,
        typer.Option(
            case_sensitive=False,
            metavar="NAME",
            help="The kind of project. To fine-tune a pretrained Hugging Face model: causal-lm (chats), "
            "language-model (the same task, on prompts and completions), classification (text), "
            "text-pairs (a reranker), regression, multi-label, token-classification, seq2seq, "
            "image-classification, vision-language (chats with pictures), dpo (preferences), embedding. "
            "To train a PyTorch model from scratch, in files "
            "that you edit: own-model (an MLP), image-classifier (a CNN).",
        ),
    ] = Template.OWN_MODEL,
) -> None:
    """Create a starter project: a config and example data, ready to train."""
    from mpt.errors import InputError, describe_full_disk

    source = TEMPLATES / template.value
    names = sorted(entry.name for entry in source.iterdir() if entry.name != "__pycache__")
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Name another folder: mpt init DIR")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            _copy(source / name, folder / name)
    except OSError as error:
        for name in names:  # or they would block the retry
            with contextlib.suppress(OSError):
                (shutil.rmtree if (folder / name).is_dir() else os.unlink)(folder / name)
        raise InputError(
            describe_full_disk(error, folder) or f"cannot write to {folder}: {error.strerror}"
        ) from None
    print(f"Wrote {', '.join(names)} to {folder.absolute()}. Next:")
    if folder.resolve() != Path.cwd():
        print(f"  cd {shlex.quote(str(folder))}")
    print("  mpt check train.yaml")
    print("  mpt train train.yaml --run-dir runs/first")


def _copy(source: Path, destination: Path) -> None:
    """Copy the content alone, as an installed package's files may be read-only."""
    if source.is_file():
        shutil.copyfile(source, destination)
        return
    destination.mkdir()
    for entry in source.iterdir():
        _copy(entry, destination / entry.name)
