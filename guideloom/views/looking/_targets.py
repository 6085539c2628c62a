"""Which stored tokens a sample trains on. The answer is read off the sample itself, so it holds for any view.

A sample's *rows* are the parts that its leaf traces, end to end. A pair has the rows of one side after those of the
other. With shifted labels there is one row more than there are inputs. No label counts for the first row of a side,
since nothing before it predicts it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, running_total
from guideloom._core.kernels import IGNORED
from guideloom._io import run
from guideloom.views._open_view import OpenView, Trace, read_pass


class Targets(NamedTuple):
    """For each row of one part of a sample: whether the loss trains towards it, and the token that the model gets."""

    learned: NDArray[np.bool_]
    inputs: Ints | None = None  # It lacks a last row that is only a label.

    def of(self, tokens: list[int]) -> list[bool] | None:
        """Say which of the part's first tokens are learned, or return None if the sample does not hold them."""
        if self.inputs is not None and self.inputs[: len(tokens)].tolist() != tokens[: len(self.inputs)]:
            return None
        return list(self.learned[: len(tokens)].tolist()) if len(self.learned) >= len(tokens) else None


def targets_of(steps: list[tuple[OpenView, int]], parts: list[Trace], stored: list[Trace]) -> list[Targets | None]:
    """Find the targets in each part of the sample on a route. The sample is read below any user's function.

    `stored` are the parts that the route's leaf traces. They differ from `parts` where a view above blanks some rows.
    """
    leaf = steps[-1][0]
    shifted = leaf.info.samples.shifted
    has_mask = leaf.decoder is not None and "loss_mask" in (leaf.decoder.dtype.names or ())
    readable = [(view, index) for view, index in steps if not view.info.runs_user_code]
    whole = None
    if parts and readable and (has_mask or shifted is not None):
        view, index = readable[0]
        (sample,) = run(read_pass(view, np.array([index]))).items(0, 1)
        whole = _targets_in(sample, shifted) if isinstance(sample, Mapping) else None
    if whole is None:
        return [None] * len(parts)
    return [None if rows is None else _cut(whole, rows) for rows in _rows_of(parts, stored)]


def _targets_in(sample: Mapping[str, Any], shifted: bool | None) -> Targets | None:
    if shifted is None:  # The view makes no labels of tokens, but it may hand on a stored mask.
        return Targets(np.asarray(sample["loss_mask"]) != 0) if "loss_mask" in sample else None
    sides = [key.removesuffix("input_ids") for key in sample if key.endswith("input_ids")]
    sides = [side for side in sides if f"{side}labels" in sample]
    if not sides:
        return None
    learned = []
    for side in sides:
        is_target = (sample[f"{side}labels"] != IGNORED) & (side != "rejected_")
        learned += [[False], is_target if shifted else is_target[1:]]
    return Targets(np.concatenate(learned), np.concatenate([sample[f"{side}input_ids"] for side in sides]))


def _rows_of(parts: list[Trace], stored: list[Trace]) -> list[slice | None]:
    """Place each part among the sample's rows, from the last: of two copies of a record, the first is blanked first."""
    firsts = running_total([part.length for part in stored]).tolist()
    candidates = reversed(list(zip(stored, firsts, strict=False)))
    found: list[slice | None] = []
    for part in reversed(parts):
        rows = None
        for whole, first in candidates:
            skipped = part.start - whole.start
            if (whole.path, whole.record) == (part.path, part.record) and 0 <= skipped <= whole.length - part.length:
                rows = slice(first + skipped, first + skipped + part.length)
                break
        found.append(rows)
    return found[::-1]


def _cut(targets: Targets, rows: slice) -> Targets:
    return Targets(targets.learned[rows], None if targets.inputs is None else targets.inputs[rows])
