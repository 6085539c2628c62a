"""Noticing a seed that would change nothing."""

from guideloom.loader.engine._checkpoint import innermost
from guideloom.views import Info, Mix


class NotGiven(int):
    """A default that can be told from the same number, given on purpose."""


def ignored_seed_flaws(data: Info, seed: int | None, argument: str) -> tuple[str, ...]:
    """Return why a loader must not be given this seed: a mix would ignore it, and every seed would give one order."""
    mix = innermost(data.description)
    if not (data.endless and isinstance(mix, Mix)) or seed == mix.seed:
        return ()
    return (
        f"{argument} is {seed}, but a mix keeps its own order, which only the mix's seed ({mix.seed}) changes. Give "
        f"the seed to MixedDataset(..., seed=) or to the recipe, and leave out {argument}.",
    )
