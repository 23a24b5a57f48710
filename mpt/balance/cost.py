"""What a step costs one worker: a fixed part, and a part for each sample."""

from dataclasses import dataclass, field
from statistics import median_low

SMOOTHING = 0.3
SETTLED_SMOOTHING = 0.08
SURPRISE = 1.3  # a reading this many times off is a stall, unless it repeats
CONFIRMATIONS = 3
HISTORY = 32
MAX_FIXED = 0.9  # of a step, so that noise cannot make samples look free


@dataclass
class CostModel:
    """seconds = fixed + units ÷ rate, fitted to readings as they come."""

    fixed: float = 0.0
    rate: float | None = None
    readings: int = 0
    since_change: int = 0
    surprises: int = 0  # in a row: positive for slow steps, negative for quick ones
    history: list[list[float]] = field(default_factory=list)  # [units, seconds], at the present speed

    def predict(self, units: float) -> float | None:
        if self.rate is None:
            return None
        return self.fixed + units / self.rate if units else 0.0

    def read(self, units: float, seconds: float) -> None:
        self.readings += 1
        self.since_change += 1
        self.history = [*self.history[1 - HISTORY :], [units, seconds]]
        if self.rate is None:
            self._pass_through(units, seconds)
            return
        expected = self.fixed + units / self.rate
        side = (seconds > expected * SURPRISE) - (seconds < expected / SURPRISE)
        self.surprises = self.surprises + side if side * self.surprises > 0 else side
        if abs(self.surprises) == CONFIRMATIONS:
            self._follow_change()
            return
        if self.readings > CONFIRMATIONS:
            seconds = min(max(seconds, expected / SURPRISE), expected * SURPRISE)
        # The longer the speed has held, the more readings are averaged.
        smoothing = min(SMOOTHING, max(SETTLED_SMOOTHING, 1 / self.since_change))
        variable = max(seconds - self.fixed, units / self.rate / 2 if self.fixed else 0.0)
        self.rate += smoothing * (units / variable - self.rate)
        if self.readings % 8 == 0 and not self.surprises:
            self._fit()

    def _pass_through(self, units: float, seconds: float) -> None:
        self.fixed = min(self.fixed, MAX_FIXED * seconds)
        self.rate = units / (seconds - self.fixed)

    def _follow_change(self) -> None:
        """Several readings agree that the model is wrong: in its fixed part, or else in the speed."""
        recent = self.history[-CONFIRMATIONS:]
        units, seconds = sorted(recent, key=lambda reading: reading[1] / reading[0])[CONFIRMATIONS // 2]
        explained = self._fit() and 1 / SURPRISE < seconds / (self.predict(units) or seconds) < SURPRISE
        if not explained:
            self.history = recent
        self._pass_through(units, seconds)
        self.surprises, self.since_change = 0, CONFIRMATIONS

    def _fit(self) -> bool:
        """Draw the line through the small and the large shares seen, if they are far enough apart."""
        sizes = [units for units, _ in self.history]
        middle = (min(sizes) + max(sizes)) / 2
        small = [reading for reading in self.history if reading[0] < middle]
        large = [reading for reading in self.history if reading[0] >= middle]
        if min(len(small), len(large)) < CONFIRMATIONS:
            return False
        (few, short), (many, long) = (map(median_low, zip(*part, strict=True)) for part in (small, large))
        if many < few * SURPRISE or long <= short:
            return False
        slope, (units, seconds) = (long - short) / (many - few), self.history[-1]
        fixed = short - few * slope
        # A reading from around a change of speed can tilt the line, so the latest one must bear it out.
        if fixed < -0.1 * short or fixed + units * slope > seconds * SURPRISE:
            return False
        self.fixed = max(fixed, 0.0)
        self._pass_through(*((few, short) if sizes[-1] < middle else (many, long)))
        return True
