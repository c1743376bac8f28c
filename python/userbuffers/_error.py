import enum


class ErrorCode(enum.IntEnum):
    """The codes of the C++ interface. Later releases may add more."""

    INVALID_ARGUMENT = 1
    INVALID_STATE = 2
    OUT_OF_MEMORY = 3
    UNSUPPORTED = 4
    SYSTEM = 5
    MISMATCH = 6
    TIMEOUT = 7
    PEER_LOST = 8
    ABORTED = 9
    IO = 10


class Error(RuntimeError):
    """What the package raises. Operators raise a plain RuntimeError with the same message.

    `rank` is the rank that failed, left, was late or disagreed, where one is known. It is numbered
    as in the manager. `group_rank` is the same rank, numbered as in the group that raised, and is
    None if that rank is no member of it.
    """

    __module__ = "userbuffers"

    def __init__(
        self, message: str, code: int, rank: int | None = None, group_rank: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = ErrorCode(code)
        self.rank = rank
        self.group_rank = group_rank

    def __reduce__(self) -> tuple[type["Error"], tuple[str, int, int | None, int | None]]:
        # Engines pickle a worker's error to report it.
        return type(self), (str(self), int(self.code), self.rank, self.group_rank)
