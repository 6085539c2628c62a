"""What tensor loaders and trainers may know and change of a `BatchLoader`, beyond its public methods."""

from dataclasses import replace
from typing import Any

from guideloom.loader._batch_loader import BatchLoader
from guideloom.loader._settings import BatchSettings
from guideloom.views import Info
from guideloom.views.order import EpochSteps


class LoaderControl:
    """A handle on a loader, for GuideLoom's other packages. It holds nothing itself, so make one wherever needed."""

    def __init__(self, loader: BatchLoader) -> None:
        self._loader = loader

    @property
    def settings(self) -> BatchSettings:
        return self._loader._batch_settings

    def change(self, **settings: Any) -> None:
        """Replace some of the `settings`, from the next loop on. The order, the seed and `drop_last` must stay."""
        self._loader._batch_settings = replace(self.settings, **settings)

    @property
    def info(self) -> Info:
        """What is known of the loader's view. This opens it."""
        return self._loader._source_info()

    def steps(self, offset: int = 0) -> EpochSteps:
        """Return this rank's steps through an epoch, from a position in it on."""
        return self._loader._epoch_steps(offset)

    def rewind(self) -> None:
        """Take back the batches of this pass: go to the epoch's start, or to the restored position."""
        self._loader._cursor.rewind()

    def plan_to_stop_at(self, position: int) -> None:
        """Say where the run will end, so that a mix's `max_passes` is not checked beyond that position."""
        self._loader._planned_stop = position
