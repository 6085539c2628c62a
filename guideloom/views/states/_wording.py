"""One difference between a saved tree and the current one, and how a message words it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

MOST_CHANGES = 10  # That a message lists.

OTHER_ROWS = "has other rows, or has them in another order (if you shuffle or split it, fix that seed)"
SPLIT_ADVICE = " A run that was begun under release 0.2.0 with train_validation_split goes on with by='sample'."


class Change(NamedTuple):
    what: str
    path: tuple[str, ...] = ()  # The sources and amendments that lead to the view that differs, from the outside in.
    subject: str = ""  # If `what` begins with a verb: its subject when there is no path.
    setting: str = ""  # The setting that differs, if it is one.
    way_out: str = ""  # Holds only for the outermost view.
    may_follow: bool = False  # Whether another change could be the cause. It is then listed only if there is no other.
    is_move: bool = False  # Whether a source has another name or place.
    loses_subset: bool = False  # As when a split by sample has become one by document.

    def under(self, label: str) -> "Change":
        """Return this change as the view one level further out sees it."""
        return self._replace(path=(label, *self.path), way_out="")

    def __str__(self) -> str:
        path = " > ".join(self.path)
        if self.subject:
            return f"{path or self.subject} {self.what}"
        return f"{path}: {self.what}" if path else self.what


class Differences(NamedTuple):
    """How a state's data differs, in words. `advice` is a sentence for the end of the message, with a space first."""

    changes: list[str]
    advice: str = ""


def worded(changes: Sequence[Change]) -> Differences:
    """Word the first few changes. Each way out is given once, after the last change that it is for."""
    shown = changes[:MOST_CHANGES]
    last_with = {change.way_out: number for number, change in enumerate(shown) if change.way_out}
    texts = [str(change) for change in shown]
    for way_out, number in last_with.items():
        texts[number] += f" ({way_out})"
    if len(changes) > len(shown):
        texts.append("and more")
    return Differences(texts, SPLIT_ADVICE if any(change.loses_subset for change in shown) else "")


def setting_changes(then: Mapping[str, Any], now: Mapping[str, Any], skipped: Iterable[str] = ()) -> Iterator[Change]:
    for name in sorted({*then, *now}.difference(skipped)):
        if then.get(name) != now.get(name):
            yield Change(f"{name} was {_shown(then.get(name))} and is now {_shown(now.get(name))}", setting=name)


def _shown(value: Any) -> str:
    return "not set" if value is None else repr(value)


def unmatched_amendment(then_at: int | None, now_at: int | None, *, is_outermost: bool = True) -> str:
    """Word the earlier of two amendments that are at different positions. None stands for no amendment."""
    if then_at is not None and (now_at is None or then_at < now_at):
        return f"the run was amended at position {then_at:,}, and this mix is not"
    if is_outermost:
        return f"this mix is amended at position {now_at:,}, which the run has passed without that"
    return f"this mix is amended at position {now_at:,}, and the run's was not"
