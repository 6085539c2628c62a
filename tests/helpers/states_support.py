"""Random trees of views and single changes to them, and states as releases 0.1.0 and 0.2.0 saved them."""

import copy
import itertools
import shutil
import warnings
from typing import NamedTuple

import numpy as np
from support import token_storage

import guideloom as gl
from guideloom.views import shared_view

DATASETS = 5
SETTINGS = {
    "CausalLMDataset": {"sequence_length": [2, 3, 4], "document_masking": [False, True]},
    "PackedDataset": {"sequence_length": [4, 6, 8], "pad_id": [0, 1], "overflow": ["split", "drop", "truncate"]},
    "PaddedDataset": {"max_length": [4, 6, 8], "pad_id": [0, 1]},
    "StreamDataset": {"sequence_length": [2, 3, 4]},
    "SequenceDataset": {"name": [None, "one", "two"]},
}


def version_1_state(view, **options):
    """Return a new `BatchLoader`'s state with the view's display text in the place of its tree."""
    description = shared_view(view).info.description
    return gl.BatchLoader(view, **options).state_dict() | {"version": 1, "view": description.text}


def outcome(state, view):
    """Restore a state, and return what happened with the message."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            gl.BatchLoader(view).load_state_dict(state)
        except gl.CheckpointError as error:
            return "refused", str(error)
    planned = [str(each.message) for each in warned if "to be amended" in str(each.message)]
    return ("warned", planned[0]) if planned else ("restored", "")


def write_datasets(folder):
    """Write the datasets under `here`, and a copy of each under `there`."""
    for number in range(DATASETS):
        records = [1000 * number + 10 * record + np.arange(2 + record % 6) for record in range(20 + number)]
        token_storage(folder / "here" / str(number), [records])
    shutil.copytree(folder / "here", folder / "there")


def make_view(plan, folder):
    """Make the view that a plan of `RandomTrees` stands for."""
    if plan["kind"] == "MixedDataset":
        view = _make_mix(plan, folder)
    elif plan["kind"] == "ConcatDataset":
        view = gl.ConcatDataset([make_view(each, folder) for each in plan["views"]])
    else:
        view = _make_leaf(plan, folder).map(_same)  # Sources of any form can be joined once they are mapped.
    for kind, value in plan["steps"]:
        if kind == "map":
            view = view.map(_same, name=value)
        elif kind == "random_map":
            view = view.random_map(_same, seed=value)
        else:
            view = gl.Subset(view, value)
    return view


def _same(sample, *_):
    return sample


def _make_leaf(plan, folder):
    if plan["kind"] == "SequenceDataset":
        return gl.SequenceDataset(list(range(plan["data"], 30 + 2 * plan["data"])), **plan["settings"])
    labels = {} if plan["kind"] == "StreamDataset" else {"shift_labels": True}
    storage = gl.open_storage(folder / plan["place"] / str(plan["data"]))
    return getattr(gl, plan["kind"])(storage, **plan["settings"], **labels)


def _make_mix(plan, folder):
    def views(plans):
        return {name: make_view(each, folder) for name, each in plans.items()}

    mix = gl.MixedDataset(views(plan["sources"]), plan["stages"], **plan["settings"])
    for amendment in plan["amendments"]:
        brought = {key: views(amendment[key]) for key in ("add", "append") if key in amendment}
        mix = mix.amend(**amendment | brought, allow_repeats=bool(brought))
    return mix


class Edit(NamedTuple):
    """One change to a plan. A refusal must have all the `words`, and may name only the `sources`."""

    plan: dict
    words: list[str] | None  # None if the change is only another way to write the same view.
    sources: set[str]


class RandomTrees:
    """Makes plans of views as plain dicts. No two sources have the same name."""

    def __init__(self, rng):
        self.rng, self._numbers = rng, itertools.count()

    def name(self):
        return f"s{next(self._numbers)}"

    def plan(self, depth):
        kind = self.rng.choice(["leaf", "MixedDataset", "MixedDataset", "ConcatDataset"]) if depth else "leaf"
        if kind == "MixedDataset":
            plan = self._mix(depth)
        elif kind == "ConcatDataset":
            plan = {"kind": kind, "views": [self.plan(depth - 1) for _ in range(self.rng.randint(1, 3))]}
        else:
            plan = self._leaf(self.rng.choice(list(SETTINGS)))
        steps = [("map", "first"), ("random_map", 3), ("map", None)]
        if kind == "leaf" or depth == 2:  # A mix cannot draw from a subset of a mix that has stages.
            steps += [("subset", range(5, -1, -1)), ("subset", [4, 0, 2, 5, 1, 3])]
        return plan | {"steps": self.rng.sample(steps, self.rng.choice([0, 0, 1, 2]))}

    def _leaf(self, kind):
        settings = {name: self.rng.choice(values) for name, values in SETTINGS[kind].items()}
        return {"kind": kind, "settings": settings, "data": self.rng.randrange(DATASETS), "place": "here"}

    def _mix(self, depth):
        sources = {self.name(): self.plan(depth - 1) for _ in range(self.rng.randint(1, 3))}
        stages = [(start, self._weights(sources)) for start in (0, 300)[: self.rng.randint(1, 2)]]
        amendments, names = [], list(sources)
        leaves = [name for name, plan in sources.items() if "data" in plan]
        for at in (100, 200)[: self.rng.choice([0, 0, 1, 2])]:
            amendment = {"at": at, "skip": self.rng.randint(1, 2)}
            if self.rng.random() < 0.5:
                names.append(self.name())
                amendment |= {"add": {names[-1]: self.plan(0)}, "weights": self._weights(names)}
            if leaves and self.rng.random() < 0.5:
                amendment["append"] = {self.rng.choice(leaves): self.plan(0)}
            amendments.append(amendment)
        settings = {"num_samples": 600, "seed": self.rng.randrange(2)}
        mix = {"sources": sources, "stages": stages, "settings": settings, "amendments": amendments}
        return {"kind": "MixedDataset", **mix}

    def _weights(self, names):
        return {name: self.rng.randint(1, 4) for name in names}

    def edit(self, plan):
        """Change one thing, anywhere in a copy of the plan."""
        plan = copy.deepcopy(plan)
        while True:
            node, path, names = self.rng.choice(list(_walk(plan, [], set())))
            edits = [self._other_spelling, self._steps]
            if node["kind"] == "MixedDataset":
                edits += [self._mix_setting, self._weight, self._stage, self._sources, self._amendment]
            elif node["kind"] == "ConcatDataset":
                edits += [self._views]
            else:
                edits += [self._setting, self._data, self._kind]
            if result := self.rng.choice(edits)(node):
                words, named = result
                return Edit(plan, words and [*path, *words], names | named)

    def _other_spelling(self, node):
        node["steps"].insert(
            self.rng.randint(0, len(node["steps"])), self.rng.choice([("map", None), ("random_map", 0)])
        )
        if node["kind"] == "MixedDataset":
            node["sources"] = dict(reversed(node["sources"].items()))
            node["stages"] = [(at, {name: w / 10 for name, w in each.items()}) for at, each in node["stages"]]
            node["settings"]["max_passes"] = 10**6
        elif "place" in node:
            node["place"] = "there"
        return None, set()

    def _steps(self, node):
        steps = node["steps"]
        if not steps or self.rng.random() < 0.3:
            steps.append(("map", "x amended at 5 to 0123456789abcdef"))
            return ["a map named 'x amended at 5 to 0123456789abcdef' was added"], set()
        number = self.rng.randrange(len(steps))
        kind, value = steps[number]
        if value is None:
            return None
        if self.rng.random() < 0.5:
            del steps[number]
            return [{"subset": "Subset"}.get(kind, kind), "removed"], set()
        steps[number] = kind, {"map": "second", "random_map": 4, "subset": [0, 1, 2, 3, 5, 4, 4]}[kind]
        words = {"map": "name was 'first' and is now 'second'", "random_map": "seed was 3 and is now 4"}
        return [words.get(kind, "indices")], set()

    def _setting(self, node):
        name, old = self.rng.choice(list(node["settings"].items()))
        new = node["settings"][name] = self.rng.choice([each for each in SETTINGS[node["kind"]][name] if each != old])
        old, new = ("not set" if each is None else repr(each) for each in (old, new))
        return [f"{name} was {old} and is now {new}"], set()

    def _data(self, node):
        node["data"] = (node["data"] + 1) % DATASETS
        return ["has other data"], set()

    def _kind(self, node):
        old = node["kind"]
        node |= self._leaf(self.rng.choice([kind for kind in SETTINGS if kind != old]))
        return [f"was a {old} and is now a {node['kind']}"], set()

    def _views(self, node):
        new = self._leaf("StreamDataset") | {"steps": [("map", "new")]}
        number = self.rng.randint(0, len(node["views"]))
        node["views"].insert(number, new)
        return [f"views[{number}] is new"], set()

    def _mix_setting(self, node):
        name = self.rng.choice(["seed", "num_samples"])
        old = node["settings"][name]
        node["settings"][name] += 7
        return [f"{name} was {old} and is now {old + 7}"], set()

    def _weight(self, node):
        tables = [each for _, each in node["stages"]] + [
            each["weights"] for each in node["amendments"] if "add" in each
        ]
        weights = self.rng.choice(tables)
        if len(weights) == 1:
            return None
        name = self.rng.choice(list(weights))
        weights[name] *= 2
        return [f"source {name!r}: weight"], {name} if len(weights) > 2 else set(weights)

    def _stage(self, node):
        if len(node["stages"]) == 1:
            node["stages"].append((400, self._weights(node["sources"])))
            return ["the stage at position 400 is new"], set()
        node["stages"][1] = 350, node["stages"][1][1]
        return ["position 300 now begins at 350"], set()

    def _sources(self, node):
        if node["amendments"]:
            return None
        sources, name, new = node["sources"], self.rng.choice(list(node["sources"])), self.name()
        tables = [sources, *(each for _, each in node["stages"])]
        choice = self.rng.choice(["gone", "new", "renamed"])
        if choice == "renamed":
            for table in tables:
                table[new] = table.pop(name)
            return [f"source {name!r} was renamed to {new!r}"], {name, new}
        if choice == "gone" and len(sources) > 1:
            for table in tables:
                del table[name]
            return [f"source {name!r} is gone"], {name}
        for table in tables:
            table[new] = self.plan(0) if table is sources else 2
        return [f"source {new!r} is new"], {new}

    def _amendment(self, node):
        amendments = node["amendments"]
        choice = self.rng.choice(["new", "gone", "skip"])
        if choice == "new" or not amendments:
            amendments.append({"at": 250, "skip": 1})
            return ["this mix is amended at position 250"], set()
        if choice == "gone":
            return [f"the run was amended at position {amendments.pop()['at']}"], set()
        amendment = self.rng.choice(amendments)
        amendment["skip"] += 5
        return [f"position {amendment['at']}", f"skip was {amendment['skip'] - 5} and is now"], set()


def _walk(plan, path, names):
    """Yield each plan of a tree, with the words that lead to it and the sources that those name."""
    yield plan, path, names
    for number, each in enumerate(plan.get("views", ())):
        yield from _walk(each, [*path, f"views[{number}]"], names)
    for name, each in plan.get("sources", {}).items():
        yield from _walk(each, [*path, f"source {name!r}"], names | {name})
    for amendment in plan.get("amendments", ()):
        for key in ("add", "append"):
            for name, each in amendment.get(key, {}).items():
                yield from _walk(each, [*path, f"position {amendment['at']}", f"source {name!r}"], names | {name})
