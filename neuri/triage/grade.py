"""Whether a finding is a bug, or only worth a look."""

from enum import StrEnum
from typing import NamedTuple


class Grade(StrEnum):
    """Only a `bug` is counted, and can fail a job."""

    BUG = "bug"
    UNSPECIFIED = "unspecified"
    MISSING_FEATURE = "missing feature"
    UNCONFIRMED = "unconfirmed"


class Heading(NamedTuple):
    title: str
    meaning: str


# For the grades that are shown apart.
HEADINGS = {
    Grade.UNSPECIFIED: Heading(
        "Unspecified", "The specification leaves it open, or upstream calls it intended."
    ),
    Grade.MISSING_FEATURE: Heading(
        "Missing features", "The compiler refuses something that it has never supported."
    ),
    Grade.UNCONFIRMED: Heading("Unconfirmed", "It has not come back in a fresh process."),
}
