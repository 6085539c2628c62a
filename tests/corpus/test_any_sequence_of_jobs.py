"""Random sequences of jobs on one dataset, some of them in two processes at once, against a plain model.

Every answer is the model's, or a refusal. A refusal is allowed only where the dataset has changed under the thing that
is read, so whatever a job reported as written can be read back.
"""

import multiprocessing
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import jobs_support as jobs
import pytest
from corpus_support import texts
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import guideloom as gl

# Who wins a race is up to chance, and Hypothesis needs draws that do not depend on that. So it draws only a seed.
generators = st.builds(random.Random, st.integers(0, 2**32))
FORMS = ["selection", "numbers", "recipe"]  # In which an exclusion is given.
LETTERS = 4  # In each text. With its end token, it fills one pack.


@contextmanager
def refusal_allowed(allowed):
    try:
        yield
    except gl.GuideLoomError:
        if not allowed:
            raise


@dataclass
class Kept:
    """A saved selection or an amended mix, with the texts that it chose."""

    thing: Any
    chosen: list[str]
    is_copy: bool = False
    may_refuse: bool = False


class Jobs(RuleBasedStateMachine):
    def __init__(self, folder, pool, outcomes):
        super().__init__()
        self.folder, self.pool, self.outcomes = folder, pool, outcomes
        self.numbers = count()
        self.data = folder / "data"
        self.documents = {}  # Texts by id, in the dataset's order.
        self.scores = {}
        self.unscored = set()  # The documents that came after the column was written. Until they are, it may refuse.
        self.scores_are_stale = False
        self.marks_are_fresh = None
        self.selections, self.mixes = [], []

    def new_documents(self, rng):
        return self.named(rng.choices(["warp", "weft", "loom", "yarn", "knot", "dyes"], k=rng.randint(1, 4)))

    def named(self, texts):
        return {next(self.numbers): text for text in texts}

    def some_ids(self, rng):
        return set(rng.sample(list(self.documents), rng.randint(1, len(self.documents))))

    def changed(self):
        self.marks_are_fresh = self.marks_are_fresh and False
        for kept in self.selections + self.mixes:
            kept.may_refuse = not kept.is_copy

    # A job is a call, and what its success means for the model.

    def growing(self, rng):
        new = self.new_documents(rng)

        def succeeded():
            self.documents |= new
            self.shards += 1
            self.unscored |= new.keys() if self.scores else set()
            self.changed()

        return (jobs.grow, self.data, self.shards, new), succeeded

    def annotating(self, ids):
        score = next(self.numbers)

        def succeeded():
            self.scores |= dict.fromkeys(ids, score)
            self.unscored -= ids
            if ids == self.documents.keys():
                self.scores_are_stale = False

        return (jobs.annotate, self.data, ids, score), succeeded

    def deduplicating(self):
        def succeeded():
            self.marks_are_fresh = True

        return (jobs.dedup, self.data), succeeded

    def selecting(self, ids, name, copy):
        chosen = [text for id, text in self.documents.items() if id in ids]

        def succeeded():
            self.selections.append(Kept(self.folder / name, chosen, is_copy=copy))

        return (jobs.select, self.data, ids, self.folder / name, copy), succeeded

    def alone(self, job, may_refuse=False):
        call, succeeded = job
        refusal = jobs.attempt(*call)
        assert may_refuse or refusal is None
        if refusal is None:
            succeeded()

    def at_once(self, first, second):
        """Run two jobs in two processes, and return how many succeeded. If both do, the first counts as earlier."""
        futures = [self.pool.submit(jobs.attempt_in_race, *call) for call, _ in (first, second)]
        winners = [job for job, future in zip((first, second), futures, strict=True) if future.result() is None]
        for _, succeeded in winners:
            succeeded()
        self.outcomes["races"] += 1
        return len(winners)

    @initialize(rng=generators)
    def build(self, rng):
        self.documents = self.new_documents(rng) | self.new_documents(rng)
        self.shards = jobs.rebuild(self.data, self.documents)
        self.exclude(rng, rng.choice(FORMS))  # Only one rule makes a mix, and Hypothesis leaves rules out at random.

    @rule(rng=generators)
    def grow(self, rng):
        self.alone(self.growing(rng))

    @rule(rng=generators, how=st.sampled_from(["the same", "more", "fewer", "reversed", "other ids"]))
    def rebuild(self, rng, how):
        documents = self.documents
        if how == "more":
            documents = documents | self.new_documents(rng)
        elif how == "fewer":
            kept = self.some_ids(rng)
            documents = {id: text for id, text in documents.items() if id in kept}
        elif how == "reversed":
            documents = dict(reversed(documents.items()))
        elif how == "other ids":
            documents = self.named(documents.values())
        self.shards, self.documents = jobs.rebuild(self.data, documents), documents
        self.scores_are_stale = bool(self.scores)
        self.changed()

    @rule()
    def move(self):
        self.data = self.data.rename(self.folder / f"moved-{next(self.numbers)}")
        for kept in self.selections + self.mixes:
            kept.may_refuse = not kept.is_copy

    @rule(rng=generators)
    def annotate_some(self, rng):
        self.alone(self.annotating(self.some_ids(rng)), may_refuse=self.scores_are_stale)

    @rule()
    def annotate_all(self):
        self.alone(self.annotating(set(self.documents)))

    @rule(rng=generators)
    def grow_and_annotate_the_new(self, rng):
        old = set(self.documents)
        self.grow(rng)
        self.alone(self.annotating(self.documents.keys() - old), may_refuse=self.scores_are_stale)

    @rule()
    def dedup(self):
        self.alone(self.deduplicating())

    @rule(rng=generators, copy=st.booleans())
    def select(self, rng, copy):
        job = self.selecting(self.some_ids(rng), f"chosen-{next(self.numbers)}", copy)
        self.alone(job, may_refuse=copy and self.has_stale_columns())

    @rule(rng=generators, form=st.sampled_from(FORMS))
    def exclude(self, rng, form):
        ids = self.some_ids(rng)
        numbers = [number for number, id in enumerate(self.documents) if id in ids]
        packs = gl.PackedDataset(gl.open_storage(self.data), LETTERS + 1, shift_labels=False)
        mix = gl.MixedDataset({"all": packs}, {"all": 1}, num_samples=1000)
        mix = mix.amend(0, exclude={"all": numbers if form == "numbers" else jobs.among(self.data, ids)})
        if form == "recipe":
            recipe = self.folder / f"run-{next(self.numbers)}.yaml"
            gl.save_recipe(mix, recipe)
            mix = recipe
        self.mixes.append(Kept(mix, [self.documents[id] for id in ids]))

    @rule()
    def annotate_halves_at_once(self):
        ids = list(self.documents)
        if len(ids) > 1:
            winners = self.at_once(self.annotating(set(ids[::2])), self.annotating(set(ids[1::2])))
            assert winners == 2 or self.scores_are_stale

    @rule(rng=generators, other=st.sampled_from(["dedup", "annotate", "select"]))
    def dedup_beside_another_job(self, rng, other):
        assert self.at_once(self.deduplicating(), self.some_job(rng, other)) >= 1

    @rule(rng=generators, other=st.sampled_from(["dedup", "annotate", "select", "grow"]))
    def grow_beside_another_job(self, rng, other):
        assert self.at_once(self.some_job(rng, other), self.growing(rng)) >= 1

    @rule(rng=generators, copy=st.booleans())
    def select_into_one_folder_at_once(self, rng, copy):
        name = f"chosen-{next(self.numbers)}"
        winners = self.at_once(*(self.selecting(self.some_ids(rng), name, copy) for _ in range(2)))
        assert winners >= 1 or (copy and self.has_stale_columns())

    def some_job(self, rng, kind):
        if kind == "annotate":
            return self.annotating(self.some_ids(rng))
        if kind == "select":
            return self.selecting(self.some_ids(rng), f"chosen-{next(self.numbers)}", copy=False)
        return self.deduplicating() if kind == "dedup" else self.growing(rng)

    def has_stale_columns(self):
        return self.scores_are_stale or bool(self.unscored) or self.marks_are_fresh is False

    @invariant()
    def the_documents_are_the_models(self):
        assert texts(self.data) == list(self.documents.values())

    @invariant()
    def each_score_is_with_its_document(self):
        if self.scores:
            with refusal_allowed(self.scores_are_stale or self.unscored):
                found = gl.open_storage(self.data).column("score").tolist()
                assert found == [self.scores.get(id) for id in self.documents]
                self.outcomes["scores"] += 1

    @invariant()
    def all_copies_but_the_first_are_marked(self):
        if self.marks_are_fresh is not None:
            with refusal_allowed(not self.marks_are_fresh):
                found, all_texts = gl.open_storage(self.data).column("duplicate"), list(self.documents.values())
                assert found.tolist() == [text in all_texts[:at] for at, text in enumerate(all_texts)]
                self.outcomes["marks"] += 1

    @invariant()
    def a_saved_selection_has_the_documents_that_it_chose(self):
        for kept in self.selections:
            with refusal_allowed(kept.may_refuse):
                assert texts(kept.thing) == kept.chosen
                self.outcomes["selections"] += 1

    @invariant()
    def an_excluded_document_is_never_learned(self):
        for kept in self.mixes:
            with refusal_allowed(kept.may_refuse):
                mix = kept.thing if isinstance(kept.thing, gl.View) else gl.load_recipe(kept.thing)
                with mix.sync_reader() as reader:
                    batch = reader.read_batch(range(len(self.documents)))
                inputs, labels = batch["input_ids"][:, :LETTERS], batch["labels"]
                learned = [bytes(row.tolist()).decode() for row in inputs[(labels != -100).any(axis=1)]]
                assert sorted(learned + kept.chosen) == sorted(self.documents.values())
                self.outcomes["exclusions"] += 1


@pytest.mark.slow
def test_each_job_gives_the_models_result_or_a_refusal(tmp_path_factory):
    context, outcomes = multiprocessing.get_context("spawn"), Counter()
    with ProcessPoolExecutor(2, context, jobs.join_race, (context.Barrier(2),)) as pool:
        run_state_machine_as_test(
            lambda: Jobs(tmp_path_factory.mktemp("jobs"), pool, outcomes),
            settings=settings(max_examples=20, stateful_step_count=12, phases=[Phase.generate]),
        )
    assert min(outcomes[kind] for kind in ("races", "scores", "marks", "selections", "exclusions")) >= 10, outcomes
