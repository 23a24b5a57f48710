"""Data that mpt reads from files itself, with no Python from the user."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

SourceFormat = Literal["auto", "idx", "npz", "text", "json"]


class FieldNames(BaseModel):
    """What the file calls each field, where that is not the usual name."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    text: str = Field("text", description="The field of a record that holds its text.")
    label: str = Field("label", description="The field of a record that holds its class, a number or a word.")
    prompt: str = Field("prompt", description="The field of a record that holds the prompt.")
    completion: str = Field("completion", description="The field of a record that holds the completion.")
    messages: str = Field("messages", description="The field of a record that holds a conversation.")
    input: str | None = Field(None, description="The array of an .npz file that holds the inputs.")
    target: str | None = Field(None, description="The array of an .npz file that holds the targets.")


class FileSource(BaseModel):
    """An IDX, .npz, plain-text, JSON Lines or JSON array source."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str = Field(min_length=1, description="A file. For text and JSON, also a folder or a glob.")
    labels: str | None = Field(
        None, description="The labels file of IDX images. By default it is found by the usual naming."
    )
    format: SourceFormat = Field(
        "auto", description="auto goes by the file's name. json covers JSON Lines and JSON arrays."
    )
    fields: FieldNames = Field(
        default_factory=lambda: FieldNames.model_validate({}),
        description="The file's own names for fields, such as {text: review, label: stars}.",
    )
    pack: bool | None = Field(
        None,
        description="Join texts and cut them into samples of data.max_length tokens, with no padding. "
        "By default plain-text files are packed and JSON records are not.",
    )
