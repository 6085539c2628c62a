"""Noticing a seed that would change nothing."""

from guideloom.views import Info


class NotGiven(int):
    """A default that can be told from the same number, given on purpose."""


def ignored_seed_flaws(info: Info, seed: int | None, argument: str) -> tuple[str, ...]:
    """Return why a loader must not be given this seed: a mix would ignore it, and every seed would give one order."""
    mix = info.description
    while mix.kind != "MixedDataset" and "" in mix.sources:
        mix = mix.sources[""]
    if not info.endless or mix.kind != "MixedDataset" or seed == mix.settings["seed"]:
        return ()
    return (
        f"{argument} is {seed}, but a mix keeps its own order, which only the mix's seed ({mix.settings['seed']}) "
        f"changes. Give the seed to MixedDataset(..., seed=) or to the recipe, and leave out {argument}.",
    )
