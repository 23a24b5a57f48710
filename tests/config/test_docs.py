from pathlib import Path

from mpt.config.problems import sections
from mpt.config.reference import MARKER, reference
from mpt.runs.events import Event

DOCS = Path(__file__).parents[2] / "docs"


def test_the_reference_is_up_to_date():
    written = (DOCS / "config.md").read_text("utf-8").partition(MARKER)[2]
    assert written == reference(), "run: python -m mpt.config.reference docs/config.md"


def test_every_key_is_described_and_in_the_reference():
    text = reference()
    for section in sections():
        for name, field in section.model_fields.items():
            assert field.description, f"{section.__name__}.{name}"
            assert f"{name}`" in text


def test_every_kind_of_event_is_documented():
    text = (DOCS / "formats.md").read_text("utf-8")
    kinds = [kind.__name__.lower() for kind in Event.__subclasses__() if kind.__module__ == Event.__module__]
    assert [kind for kind in kinds if f"`{kind}`" not in text] == []
