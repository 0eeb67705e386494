"""Adding to a result the checks that its request asks for."""

from probing.analysis.bootstrap import MIN_SENTENCES
from probing.analysis.controls import run_control, with_random_labels
from probing.analysis.stability import measure_stability
from probing.probe.examples import Splits
from probing.probed import Probed
from probing.progress import Progress
from probing.results import Result
from probing.settings import ProbeSettings


def scrutinise(
    result: Result,
    probed: Probed,
    untrained: Splits | None,
    settings: ProbeSettings,
    progress: Progress,
    allow_pickle: bool,
) -> Result:
    selection, splits, warnings = probed.selection, probed.splits, list(result.warnings)
    intervals = probed.intervals(
        selection.test_log_probabilities, selection.test_predictions, splits, settings
    )
    if settings.bootstrap and not intervals:
        warnings.append(
            f"There are no intervals: the test words are in fewer than {MIN_SENTENCES} sentences."
        )
    if intervals and intervals.low.nmi[-1] <= 0 < result.curves.lbnmi[-1]:
        warnings.append(
            f"At {len(result.dimensions)} dimensions NMI is not clearly above zero. LBNMI is a running maximum "
            "of test scores, so it can be positive by chance: read the raw curve and its interval."
        )

    controls = {}
    if "random_labels" in settings.controls:
        relabelled = with_random_labels(probed, settings.seed)
        controls["random_labels"] = run_control("random_labels", relabelled, probed, settings, progress)
    if untrained:
        controls["untrained"] = run_control("untrained", untrained, probed, settings, progress)

    # These two import scikit-learn and transformers, which a plain probe from the cache does without.
    rankings, intervention = {}, None
    if settings.rankings or settings.given_dimensions:
        from probing.analysis.linear import MAX_EXAMPLES
        from probing.analysis.rankings import compare_rankings

        rankings = compare_rankings(probed, settings, progress)
        if max(len(splits.train), len(splits.dev)) > MAX_EXAMPLES:
            warnings.append(
                f"The logistic regressions saw an even sample of {MAX_EXAMPLES:,} tokens per split."
            )
    if settings.intervene:
        from probing.analysis.intervention import intervene

        intervention = intervene(
            probed.corpus, probed.task, splits, result.dimensions, result.layer, settings,
            progress=progress, allow_pickle=allow_pickle,
        )  # fmt: skip

    return result.model_copy(
        update={
            "intervals": intervals,
            "controls": controls,
            "rankings": rankings,
            "stability": measure_stability(probed, settings, progress) if settings.stability else None,
            "intervention": intervention,
            "warnings": warnings,
        }
    )
