"""The wall-clock budget of a fit."""

from __future__ import annotations

import math
import time


class TimeBudget:
    """A deadline, `seconds` after construction. It may be infinite."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._deadline = time.perf_counter() + seconds

    @property
    def remaining_seconds(self) -> float:
        return max(self._deadline - time.perf_counter(), 0.0)

    @property
    def is_spent(self) -> bool:
        return not self.remaining_seconds

    def allocate(self, fraction: float) -> TimeBudget:
        """Return a budget for one step. What the step does not use remains for later steps."""
        return TimeBudget(self.remaining_seconds * fraction)
