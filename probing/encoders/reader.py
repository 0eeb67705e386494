"""Getting a dataset's features from an encoder or its cache, without keeping every column of a very wide search.

A search that is screened takes one of three ways, which give the same shortlist:

    small, or already at hand    every column is kept, as for a search of one site
    up to a few gigabytes        every column of the examples is held in the cache until the shortlist is copied out
    larger                       a sample gives running sums, and a second pass reads only the shortlist
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.data.dataset import Task
from probing.data.inputs import Inputs
from probing.encoders.addresses import Layout
from probing.encoders.cache.entry import Entry
from probing.encoders.cache.filling import cached_vectors, stored_vectors
from probing.encoders.cache.space import size_limit
from probing.encoders.encoder import NO_SUBTOKEN, NO_VECTOR, Encoder, Site, Vectors
from probing.encoders.features import Features
from probing.encoders.hf.transformer import Transformer
from probing.io.disk import remembered
from probing.probe.examples import Examples, Shortlist, joined
from probing.probe.screening import SHORTLIST, RunningSums, Screen, membership, passing
from probing.probe.threads import blas, chunks, in_threads
from probing.progress import Progress

KEPT_WHOLE_BYTES, HELD_BYTES = 200 * 10**6, 2 * 10**9
_UNSCREENED = 256
# Part of a remembered shortlist's key. Raise it when the screen changes.
_SCREEN_VERSION = 1


class Reader:
    """`searches` lists the sites of each selection. A joint search of more than `widest` columns is prefiltered."""

    def __init__(
        self,
        encoder: Encoder,
        spans: Inputs,
        searches: Sequence[Sequence[Site]],
        widest: int,
        progress: Progress,
    ) -> None:
        self.encoder, self._spans, self._progress = encoder, spans, progress
        self._sites = sites = [site for search in searches for site in search]
        may_screen = len(sites) > len(searches) and not sites[0].sae
        self._whole = stored_vectors(encoder, spans, sites) if may_screen else None
        widths = encoder.widths(sites, progress) if may_screen and not self._whole else None
        width = sum(widths.values()) if widths else 0
        if not widths or width <= widest or 4 * width * len(spans) <= KEPT_WHOLE_BYTES:
            self._whole = self._whole or cached_vectors(encoder, spans, sites, progress)
            widths = {site: array.shape[1] for site, array in self._whole.at.items()}
        self.layouts = [Layout({site: widths[site] for site in search}, encoder.namer) for search in searches]
        self.screens = may_screen and self.layouts[0].width > widest

    def without_vectors(self) -> tuple[NDArray[np.bool_], str]:
        """The spans that have no vector, and why."""
        if self._whole:
            return self._whole.row_of_span == NO_VECTOR, self._whole.coverage.missing_reason
        return np.isin(np.arange(len(self._spans)), self._model.without_subtokens(self._spans)), NO_SUBTOKEN

    def features(self, tasks: Sequence[Task], named: Iterable[int], k: int, seed: int) -> list[Features]:
        """For each search. A screened one serves only these tasks, and always keeps the `named` dimensions."""
        if self._whole and not self.screens:
            return [Features(layout, self._whole.of(layout.sites)) for layout in self.layouts]
        (layout,), encoder, sites = self.layouts, self.encoder, self._sites
        examples = np.unique(np.concatenate([part.spans for task in tasks for part in task.parts]))
        needed = self._spans.wanting(examples)
        fits = 4 * layout.width * len(examples) <= min(HELD_BYTES, size_limit() // 2)
        screens = {task.digest: self._screen(task) for task in tasks}

        @cache
        def screened() -> dict[str, dict[str, Any]]:
            held = self._whole or (cached_vectors(encoder, needed, sites, self._progress) if fits else None)
            return dict(zip(screens, self._screened(list(screens.values()), held), strict=True))

        generator = np.random.default_rng(seed)
        unscreened = generator.permutation(layout.width)[: max(_UNSCREENED, 2 * k)]
        always = np.union1d(unscreened, np.fromiter(named, np.int64))
        entry, shortlists = Entry.of(encoder, self._spans, sites), {}
        for digest, screen in screens.items():
            question = [
                "shortlist",
                _SCREEN_VERSION,
                SHORTLIST,
                entry.folder.name,
                [site.layer for site in sites],
                digest,
            ]
            found = remembered(question, lambda: screened()[digest])  # noqa: B023 (called at once)
            kept = np.union1d(found["passed"], always)
            passed = np.stack([np.isin(kept, each) for each in found["passed"]])
            shortlists[digest] = (
                Shortlist(kept, passed, np.isin(kept, unscreened), found["constant"]),
                screen.folds,
            )
        if self._whole:
            return [Features(layout, self._whole, shortlists)]
        narrowed = layout.narrowed(
            np.concatenate([shortlist.dimensions for shortlist, _ in shortlists.values()])
        )
        held = stored_vectors(encoder, needed, sites)
        vectors = cached_vectors(encoder, needed, narrowed, self._progress, wider=held)
        if held:
            Entry.of(encoder, needed, sites).remove()
        return [Features(layout, vectors, shortlists)]

    def means(
        self, spans: NDArray[np.int64], labels: NDArray[np.int64], layout: Layout
    ) -> NDArray[np.floating]:
        """Of every dimension, screened or not, over the spans with each label: (labels, width)."""
        weights = membership(spans, labels, (len(self._spans), labels.max() + 1))
        return np.hstack([each.means for each in self._sums(weights, layout.sites, self._whole)])

    @property
    def _model(self) -> Transformer:
        """Only a transformer's search is not kept whole."""
        return cast(Transformer, self.encoder)

    def _screen(self, task: Task) -> Screen:
        parts = [
            Examples(None, part.spans, part.labels, groups=part.groups) for part in (task.train, task.dev)
        ]
        examples = joined(parts, np.arange(sum(map(len, parts))))
        # Lots go by text, so that the samples of all tasks lie in the same few texts.
        lots = np.random.default_rng(0).random(self._spans.input_count)[self._spans.input_of(examples.rows)]
        return Screen.of(examples, lots)

    def _screened(self, screens: list[Screen], held: Vectors | None) -> Iterable[dict[str, Any]]:
        weights = sparse.hstack([screen.weights(len(self._spans)) for screen in screens], "csr")
        sums, first_cell = self._sums(weights, self._sites, held), 0
        for screen in screens:
            shares = np.hstack([screen.shares(each, first_cell) for each in sums])
            first_cell += screen.cells
            yield {"passed": passing(shares), "constant": int(np.count_nonzero(shares[-1] == -1))}

    def _sums(self, weights: Any, sites: Sequence[Site], held: Vectors | None) -> list[RunningSums]:
        if not held:
            return self._model.sums(self._spans, sites, weights, self._progress)
        spans = np.unique(weights.nonzero()[0])
        rows, dense = held.row_of_span[spans], weights[spans].toarray().T

        def summed(site: Site) -> RunningSums:
            running, array = RunningSums(), held.at[site]
            for chunk in chunks(len(rows), array.shape[1], 2**19):
                running.add(
                    dense[:, chunk], array[rows[chunk]].astype(np.result_type(array, np.float32), copy=False)
                )
            return running

        with blas().limit(limits=1):
            return list(in_threads(summed, sites))
