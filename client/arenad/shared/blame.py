"""Who is to blame when a candidate's session ends, and whether it is tried again.

The daemon, the client and a fleet each see some endings first. All of them ask here, and pass the answer on.
"""

from enum import Enum

MOST_ATTEMPTS = 5
# Chance does not explain so many daemons dying under one candidate.
_DEATHS_THAT_CONVICT = 2


class Blame(Enum):
    """Those that settle the candidate have its status as their value."""

    TIMEOUT = "timeout"
    CRASH = "crash"
    ERROR = "error"
    """Not the candidate, but it has been tried often enough for now."""
    RETRY = "retry"
    OPERATOR = "operator"
    """Somebody ended the sweep on purpose, so it does not go on."""


def blame(reason: str, attempts: int = 1, deaths: int = 0, *, its_own: bool = True) -> Blame:
    """`reason` is an `Ended.reason`, or empty if nobody could give one.

    The candidate has had so many `attempts` in a row, and a daemon died in so many of them (`deaths`). An ending
    that is not known to be `its_own` may be that of the sweep around it.
    """
    if its_own and reason == "launch_timeout":
        return Blame.TIMEOUT
    if (its_own and reason == "fault") or deaths >= _DEATHS_THAT_CONVICT:
        return Blame.CRASH
    if reason == "operator":
        return Blame.OPERATOR
    return Blame.RETRY if attempts < MOST_ATTEMPTS else Blame.ERROR
