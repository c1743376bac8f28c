"""How many of an engine's calls the plug-in carried, fused and declined."""

import collections
import dataclasses


@dataclasses.dataclass
class Counts:
    """One rank's calls. A call in a CUDA graph counts when it is captured, not when it replays."""

    carried: int = 0
    fused: int = 0
    """The carried calls that also ran a norm."""
    declined: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """The calls that went back to the engine, by reason."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.carried + other.carried, self.fused + other.fused, self.declined + other.declined
        )

    def as_dict(self) -> dict[str, object]:
        return {"carried": self.carried, "fused": self.fused, "declined": dict(self.declined)}

    def __str__(self) -> str:
        reasons = ", ".join(f"{count} for {why}" for why, count in self.declined.most_common())
        summary = f"carried {self.carried} calls, fused {self.fused} of them, and declined"
        return f"{summary} {reasons or 'none'}"
