"""The checks that a request asks for, added to each of its results."""

from typing import Any

from probing.analysis.bootstrap import MIN_SENTENCES
from probing.analysis.controls import run_control, with_random_labels
from probing.analysis.precision import PrecisionCheck, prepare_precision_check
from probing.analysis.stability import measure_stability
from probing.corpus.corpus import Corpus
from probing.embeddings.embed import embed
from probing.embeddings.embedding import Embedding
from probing.embeddings.sources import parse_source
from probing.errors import DimprobeError
from probing.probed import Probed, vectors_for
from probing.progress import Progress
from probing.results import Result
from probing.settings import ProbeSettings

Findings = dict[str, Any]


class Scrutiny:
    """Rankings need scikit-learn, and interventions transformers, so each is imported only when asked for."""

    def __init__(self, settings: ProbeSettings, progress: Progress, allow_pickle: bool) -> None:
        self._settings, self._progress, self._allow_pickle = settings, progress, allow_pickle
        self._untrained: Embedding | None = None
        self._precision: PrecisionCheck | None = None
        if settings.intervene:
            from probing.analysis.intervention import check_can_intervene

            check_can_intervene(settings)

    def prepare(self, corpus: Corpus, embedding: Embedding) -> None:
        """Compute the further vectors that the checks need, once for all attributes and layers."""
        settings, progress, allow_pickle = self._settings, self._progress, self._allow_pickle
        if settings.precision != "float32" and parse_source(settings.model).kind == "transformer":
            self._precision = prepare_precision_check(corpus, embedding, settings, progress, allow_pickle)
        if "untrained" in settings.controls:
            self._untrained = embed(
                corpus.sentences(),
                settings,
                progress=progress,
                allow_pickle=allow_pickle,
                untrained_seed=settings.seed,
            )

    def add_to(self, result: Result, probed: Probed) -> Result:
        for check in (
            self._intervals,
            self._controls,
            self._rankings,
            self._stability,
            self._use,
            self._arithmetic,
        ):
            found = check(result, probed)
            result = result.model_copy(
                update={**found, "warnings": result.warnings + found.get("warnings", [])}
            )
        return result

    def _intervals(self, result: Result, probed: Probed) -> Findings:
        if not self._settings.bootstrap:
            return {}
        scores = probed.selection.test_log_probabilities, probed.selection.test_predictions
        intervals = probed.intervals(*scores, probed.splits, self._settings)
        if not intervals:
            return {
                "warnings": [
                    f"There are no intervals: the test words are in under {MIN_SENTENCES} sentences."
                ]
            }
        if intervals.low.nmi[-1] <= 0 < result.curves.lbnmi[-1]:
            caution = (
                f"At {len(result.dimensions)} dimensions NMI is not clearly above zero. LBNMI is a running maximum "
                "of test scores, so it can be positive by chance: read the raw curve and its interval."
            )
            return {"intervals": intervals, "warnings": [caution]}
        return {"intervals": intervals}

    def _controls(self, result: Result, probed: Probed) -> Findings:
        problems = {}
        if "random_labels" in self._settings.controls:
            problems["random_labels"] = with_random_labels(probed, self._settings.seed)
        if self._untrained:
            problems["untrained"] = vectors_for(probed.task, self._untrained, result.layer)
        controls = {
            name: run_control(name, splits, probed, self._settings, self._progress)
            for name, splits in problems.items()
        }
        return {"controls": controls}

    def _rankings(self, result: Result, probed: Probed) -> Findings:
        if not (self._settings.rankings or self._settings.given_dimensions):
            return {}
        from probing.analysis.linear import MAX_EXAMPLES
        from probing.analysis.rankings import compare_rankings

        found: Findings = {"rankings": compare_rankings(probed, self._settings, self._progress)}
        if max(result.tokens["train"], result.tokens["dev"]) > MAX_EXAMPLES:
            found["warnings"] = [
                f"The logistic regressions saw an even sample of {MAX_EXAMPLES:,} tokens per split."
            ]
        return found

    def _stability(self, result: Result, probed: Probed) -> Findings:
        if not self._settings.stability:
            return {}
        return {"stability": measure_stability(probed, self._settings, self._progress)}

    def _use(self, result: Result, probed: Probed) -> Findings:
        if not self._settings.intervene:
            return {}
        from probing.analysis.intervention import intervene

        intervention = intervene(
            probed.corpus, probed.task, probed.splits, result.dimensions, result.layer, self._settings,
            progress=self._progress, allow_pickle=self._allow_pickle,
        )  # fmt: skip
        return {"intervention": intervention}

    def _arithmetic(self, result: Result, probed: Probed) -> Findings:
        if not self._precision:
            return {}
        precision = self._settings.precision
        try:
            effect = self._precision.effect(probed, result.layer, self._settings)
        except DimprobeError as error:
            return {"warnings": [f"The sample was too small to measure the effect of {precision}: {error}"]}
        summary = (
            f"On {effect.tokens:,} tokens, {precision} and float32 agree on the first {effect.same_first} dimensions "
            f"and share {effect.shared} of {len(result.dimensions)}; NMI moves by {effect.nmi_change:+.3f}."
        )
        return {"precision_effect": effect, "warnings": [summary]}
