"""What a study's datasets have in common, so that its probes can be given the same task."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from probing.data.dataset import Dataset
from probing.errors import DimprobeError
from probing.operations.corpus import eligibility_of
from probing.pipeline import Experiment
from probing.progress import Progress
from probing.schema.probe_request import MBERT, CorpusSettings, ProbeSettings
from probing.studies.request import StudySettings
from probing.studies.sharing import Offer, check_names, shared_values

_CORPUS = set(CorpusSettings.model_fields) - {"seed"}


@dataclass(frozen=True)
class Survey:
    """What each of a study's datasets could be probed for."""

    study: StudySettings
    offers: list[Offer]
    is_complete: bool

    @classmethod
    def of(cls, study: StudySettings, read: Callable[[ProbeSettings], Dataset], progress: Progress) -> Self:
        """Without the models. A dataset that cannot be read is left to fail its own probes."""
        if not (study.share_values or study.attributes or study.values):
            return cls(study, [], is_complete=True)
        requests = {(each.dataset_name, each.settings.seed): each.settings for each in study.named_members()}
        offers = []
        for done, request in enumerate(requests.values()):
            progress("reading the study's datasets", done, len(requests))
            light = request.model_copy(update={"model": MBERT, "sae": None, "long_sentences": "window"})
            with suppress(DimprobeError):
                offers.append(Offer.of(_corpus(request), read(light), eligibility_of(request)))
        # A dataset that cannot be read may have what the others lack.
        if is_complete := len(offers) == len(requests):
            check_names(offers)
        return cls(study, offers, is_complete)

    def narrowed(self, experiment: Experiment, request: ProbeSettings) -> Experiment:
        """A member's experiment, on the values that the study's probes share."""
        if not self.study.share_values:
            return experiment
        shared = shared_values(self.offers, _corpus(request))
        unshared = {
            task.attribute: sorted({*task.values} - {*kept})
            for task in experiment.tasks()
            if {*(kept := shared.get(task.attribute, task.values))} < {*task.values}
        }
        notes = [
            f"{attribute} is probed on the values that the study's probes share: {', '.join(shared[attribute])}. "
            f"Left out: {', '.join(values)}."
            for attribute, values in unshared.items()
        ]
        return replace(
            experiment,
            wanted=replace(experiment.wanted, shared=shared),
            dataset=experiment.dataset.noting(*notes),
            origin={**experiment.origin, "unshared_values": unshared},
        )


def _corpus(request: ProbeSettings) -> str:
    return request.model_dump_json(include=_CORPUS)
