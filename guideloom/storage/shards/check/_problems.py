"""Running checks on files of any layout, and collecting what they find."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from guideloom._core import Progress
from guideloom.errors import FormatVersionError, GuideLoomError


@dataclass(frozen=True)
class Problem:
    """One defect: the file that it is in, and a message that names the file and the remedy."""

    path: str
    message: str


class FileCheck(NamedTuple):
    """A check that reads a file, and has not begun yet."""

    path: str
    size: int  # The bytes that it will read.
    steps: Iterator[int]  # Does the work. It yields the size of each chunk that it reads, and raises at a defect.


class Verification:
    """Collects the errors that checks raise, as `problems`."""

    def __init__(self, progress: Progress = lambda done, total: None) -> None:
        self.problems: list[Problem] = []
        self._progress = progress

    @contextmanager
    def checking(self, path: str) -> Iterator[str]:
        """Turn an error in the block into a problem of this file."""
        try:
            yield path
        except FormatVersionError:
            raise
        except GuideLoomError as error:
            self.problems.append(Problem(path, str(error)))
        except OSError as error:
            self.problems.append(Problem(path, f"{path} cannot be read: {error}"))

    def scan(self, checks: Sequence[FileCheck]) -> None:
        """Run these checks in order, and report the bytes read as progress."""
        done = 0
        total = sum(check.size for check in checks)
        for check in checks:
            with self.checking(check.path):
                for position in accumulate(check.steps):
                    self._progress(done + position, total)
            done += check.size
        self._progress(done, total)
