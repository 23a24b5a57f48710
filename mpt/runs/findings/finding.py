"""One thing worth telling the user about a run."""

from dataclasses import dataclass, field

from mpt.runs.events import Gain, Note, Severity


@dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    message: str  # what happened and where, with the evidence
    fix: str | None = None  # overrides, as typed on the command line
    rank: int | None = None
    step: int | None = None
    cost_seconds: float | None = None  # of training time, over the whole run
    speedup: float | None = None  # what the fix should bring
    evidence: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, note: Note) -> "Finding":
        named = note.rank is None or f"rank {note.rank}" in note.message.lower()
        message = note.message if named else f"Rank {note.rank}: {note.message}"
        return cls(note.severity, note.code, message, note.fix, note.rank, note.step)

    @classmethod
    def of_gain(cls, gain: Gain) -> "Finding":
        return cls("info", "gain", f"{gain.message}." if gain.fix else gain.message, gain.fix, step=gain.step)

    @property
    def sentence(self) -> str:
        """The message with its fix, for places that have one text."""
        if self.fix is None or self.fix in self.message:
            return self.message
        return f"{self.message} Try: {self.fix}"
