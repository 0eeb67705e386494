"""The checks that a request asks for, added to each of its results."""

from collections.abc import Callable, Iterator
from typing import Any

from probing.checks.controls import run_control, with_random_labels
from probing.checks.precision import PrecisionCheck, prepare_precision_check
from probing.checks.probed import Probed, vectors_for
from probing.checks.stability import measure_stability
from probing.data.dataset import Corpus
from probing.encoders.embed import embed
from probing.encoders.encoder import Embedding
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError
from probing.probe.examples import Splits
from probing.progress import Progress
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result
from probing.stats.bootstrap import MIN_SENTENCES

Findings = dict[str, Any]
Check = Callable[[Result, Probed, Progress], Findings]


class Scrutiny:
    """Rankings need scikit-learn, and interventions transformers, so each is imported only when asked for."""

    def __init__(self, settings: ProbeSettings, allow_pickle: bool) -> None:
        self._settings, self._allow_pickle = settings, allow_pickle
        self._untrained: Embedding | None = None
        self._precision: PrecisionCheck | None = None
        asked = {
            self._random_labels: "random_labels" in settings.controls,
            self._untrained_model: "untrained" in settings.controls,
            self._rankings: settings.rankings or settings.given_dimensions,
            self._stability: settings.stability,
            self._use: settings.intervene,
            self._arithmetic: settings.precision != "float32"
            and parse_source(settings.model).kind == "transformer",
        }
        self.slow_checks: list[Check] = [check for check, is_asked in asked.items() if is_asked]
        if settings.intervene:
            from probing.interventions.editing import check_can_intervene

            check_can_intervene(settings)

    def prepare(self, corpus: Corpus, embedding: Embedding, progress: Progress) -> None:
        """Compute the further vectors that the checks need, once for all attributes and layers."""
        settings, allow_pickle = self._settings, self._allow_pickle
        if self._arithmetic in self.slow_checks:
            self._precision = prepare_precision_check(corpus, embedding, settings, progress, allow_pickle)
        if "untrained" in settings.controls:
            self._untrained = embed(
                corpus.sentences(),
                settings,
                progress=progress,
                allow_pickle=allow_pickle,
                untrained_seed=settings.seed,
            )

    def add_to(self, result: Result, probed: Probed, parts: Iterator[Progress]) -> Result:
        """Each of the slow checks reports to the next of `parts`."""
        result = _with(result, self._intervals(result, probed))
        for check in self.slow_checks:
            result = _with(result, check(result, probed, next(parts)))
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

    def _random_labels(self, result: Result, probed: Probed, progress: Progress) -> Findings:
        splits = with_random_labels(probed, self._settings.seed)
        return self._control("random_labels", splits, result, probed, progress)

    def _untrained_model(self, result: Result, probed: Probed, progress: Progress) -> Findings:
        assert self._untrained
        splits = vectors_for(probed.task, self._untrained, result.layer)
        return self._control("untrained", splits, result, probed, progress)

    def _control(
        self, name: str, splits: Splits, result: Result, probed: Probed, progress: Progress
    ) -> Findings:
        return {
            "controls": {**result.controls, name: run_control(name, splits, probed, self._settings, progress)}
        }

    def _rankings(self, result: Result, probed: Probed, progress: Progress) -> Findings:
        from probing.checks.rankings import MAX_EXAMPLES, compare_rankings

        found: Findings = {"rankings": compare_rankings(probed, self._settings, progress)}
        if max(result.tokens["train"], result.tokens["dev"]) > MAX_EXAMPLES:
            found["warnings"] = [
                f"The logistic regressions saw an even sample of {MAX_EXAMPLES:,} tokens per split."
            ]
        return found

    def _stability(self, result: Result, probed: Probed, progress: Progress) -> Findings:
        return {"stability": measure_stability(probed, self._settings, progress)}

    def _use(self, result: Result, probed: Probed, progress: Progress) -> Findings:
        from probing.interventions.editing import intervene

        intervention = intervene(
            probed.corpus, probed.task, probed.splits, result.dimensions, result.layer, self._settings,
            progress=progress, allow_pickle=self._allow_pickle,
        )  # fmt: skip
        return {"intervention": intervention}

    def _arithmetic(self, result: Result, probed: Probed, progress: Progress) -> Findings:
        assert self._precision
        progress("comparing with float32", 0, 1)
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


def _with(result: Result, found: Findings) -> Result:
    return result.model_copy(update={**found, "warnings": result.warnings + found.get("warnings", [])})
