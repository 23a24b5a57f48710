"""Data that mpt reads from files itself, with no Python from the user."""

import io
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from mpt.config.section import Section
from mpt.config.values import Positive, expecting

SourceFormat = Literal[
    "auto", "idx", "npz", "text", "json", "csv", "xlsx", "parquet", "arrow", "datasets", "images"
]


def _other_name(meaning: str) -> Any:
    """Unset, and not the standard name, so that a run saved without this key resumes with no change."""
    return Field(None, description=f"The field with {meaning}.")


class FieldNames(BaseModel):
    """What the file calls each field, where that is not the usual name."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    text: str = Field("text", description="The field with the text.")
    label: str = Field("label", description="The field with the class, a number or a word.")
    prompt: str = Field("prompt", description="The field with the prompt.")
    completion: str = Field("completion", description="The field with the completion.")
    messages: str = Field("messages", description="The field with a conversation.")
    text_pair: str | None = _other_name("the second text of a pair")
    tokens: str | None = _other_name("the words to tag")
    tags: str | None = _other_name("a tag for each word")
    conversations: str | None = _other_name("ShareGPT's turns")
    instruction: str | None = _other_name("Alpaca's instruction")
    output: str | None = _other_name("Alpaca's answer")
    system: str | None = _other_name("a system prompt")
    chosen: str | None = _other_name("the preferred answer")
    rejected: str | None = _other_name("the answer to avoid")
    anchor: str | None = _other_name("the text to embed")
    positive: str | None = _other_name("a text that matches the anchor")
    negative: str | None = _other_name("a text that does not match the anchor")
    image: str | None = _other_name("an image or its path")
    input: str | None = Field(
        None, description="The array of an .npz file that holds the inputs, or the field with Alpaca's input."
    )
    target: str | None = Field(None, description="The array of an .npz file that holds the targets.")


Names = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Delimiter = Annotated[
    str,
    Field(min_length=1, max_length=1),
    BeforeValidator(lambda given: "\t" if given in ("tab", "\\t") else given),
]


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise ValueError(
            f"expected a text encoding that Python knows, such as cp1252, got {name!r}"
        ) from None
    return name


def _metric_word(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII) or re.match("ema(_|$)", name):
        raise ValueError(f"expected letters, digits, - and _, and another word than ema, got {name!r}")
    return name


Weight = Annotated[
    Positive | None, Field(description="In a list under `data.train`: this source's share of the samples.")
]
SourceName = Annotated[
    Annotated[str, AfterValidator(_metric_word)] | None,
    Field(description="What to call this source. Under `data.val`, it is also scored as `val_NAME_loss`."),
]


class Reading(Section):
    """The rules by which files become samples."""

    splits: Literal["pick", "join"] = Field(
        "pick", description="`join` reads files, folders and rows that are named train and test as one."
    )
    copies: Literal["together", "apart"] = Field(
        "together", description="`apart` lets `val_fraction` hold out copies of training samples."
    )
    labels: Literal["written", "loose"] = Field(
        "written", description="`loose` reads the label 007 as 7, and takes n/a or a;b for a class."
    )
    turns: Literal["marked", "all"] = Field(
        "marked", description="`all` also learns answers that are empty, or marked as in `loss: false`."
    )
    fields: Literal["all", "basic"] = Field(
        "all",
        description="`basic` leaves out a layout's further fields, such as Alpaca's `history`. "
        "It also leaves out a single text's token types, and pads XLNet on the right.",
    )
    dropped: Literal["refuse", "warn"] = Field(
        "refuse", description="What to do where a part of a record would not reach the model."
    )
    length: Literal["whole", "short"] = Field(
        "whole", description="Without `data.max_length`, `short` cuts records at 1,024 tokens, and not 8,192."
    )


class FileSource(BaseModel):
    """Files of records, text, images or arrays, or a data set on the Hugging Face Hub."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    path: str = Field("", description="A file, a folder or a glob. Either this or `hf` is required.")
    hf: str | None = Field(None, min_length=1, description="A data set on the hub, or a local copy of one.")
    subset: str | None = Field(
        None,
        description="A hub data set's configuration, such as `sst2`; a workbook's sheet; "
        "or the key of a JSON object that holds the records.",
    )
    revision: str | None = Field(None, description="With `hf`: a branch, a tag or a commit.")
    split: str | None = Field(
        None,
        description="Where the source has several. By default train; for data.val, validation or test.",
    )
    labels: str | None = Field(
        None, description="The labels file of IDX images. By default it is found by the usual naming."
    )
    format: SourceFormat = Field(
        "auto",
        description="`auto` goes by the file's name. `json` also reads JSON Lines, and `csv` reads TSV.",
    )
    fields: FieldNames = Field(
        default_factory=lambda: FieldNames.model_validate({}),
        description="The file's own names for fields, such as {text: review, label: stars}.",
    )
    pack: Annotated[bool | Literal["apart"], expecting("true, false or apart")] | None = Field(
        None,
        description="Join texts and cut them into samples of data.max_length tokens, with no padding. "
        "`apart` also keeps each record from seeing the others. "
        "By default plain-text files are packed and records are not.",
    )
    ignore: Names | None = Field(None, description="Fields to pass over without a warning, such as [source].")
    delimiter: Delimiter | None = Field(
        None, description="Between a table's columns: one character, or `tab`. By default the header's."
    )
    quoted: bool | None = Field(None, description="`false` for a table in which quotes are plain text.")
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = Field(
        None, description="Of a text file, such as `cp1252` for Excel's CSV. By default UTF-8 or UTF-16."
    )
    label_separator: str | None = Field(
        None, min_length=1, description="What stands between several labels in one cell, such as `;`."
    )
    weight: Weight = None
    name: SourceName = None

    @property
    def origin(self) -> str:
        return self.hf or self.path

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.path) == bool(self.hf):
            raise ValueError("give either path (files) or hf (a data set on the hub)")
        if self.hf and self.format != "auto":
            raise ValueError("format does nothing beside hf; remove it")
        return self
