"""A loader as a source for `torchdata.nodes`."""

from collections.abc import Iterator
from typing import Any

from torchdata.nodes import BaseNode

from guideloom.loader.engine import EpochLoader


class LoaderNode(BaseNode):  # type: ignore[misc]
    """Gives one epoch after each reset.

    A loader turns its epoch with the last batch, but the nodes downstream must still see that epoch end, after a
    restore too. So the state also says whether the end is due.
    """

    def __init__(self, loader: EpochLoader) -> None:
        super().__init__()
        self._loader = loader

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if initial_state is not None:
            self._loader.load_state_dict(initial_state["loader"])
        self._ended = initial_state is not None and initial_state["ended"]
        self._batches: Iterator[Any] = iter(self._loader)

    def next(self) -> Any:
        if self._ended:
            raise StopIteration
        epoch = self._loader.epoch
        batch = next(self._batches)
        self._ended = self._loader.epoch != epoch
        return batch

    def get_state(self) -> dict[str, Any]:
        return {"loader": self._loader.state_dict(), "ended": self._ended}
