"""Running a monitor over finished texts: each one's highest window, and the passages at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from probing.data.inputs import Spans
from probing.edit.windows import Rows, Scorer
from probing.encoders.encoder import Encoder, Layout
from probing.encoders.hf.lens import Lens, Trace
from probing.outcomes.monitor import Monitor
from probing.progress import Progress
from probing.schema.monitoring import FlaggedPassage, WatchedText
from probing.stats.intervals import Floats

_PASSAGES, _TOKENS_AROUND, _FIRED = 30, 25, 3
Peak = tuple[float, int, int]
"""A window's score, its first sub-token, and the one after its last."""


def lens_on(encoder: Encoder, layout: Layout, dimensions: Sequence[int], progress: Progress) -> Lens:
    """A lens that reads these dimensions in texts of any length."""
    return encoder.lens(list(map(layout.address, dimensions)), progress).cutting_conversations()


@dataclass(frozen=True)
class Scanner:
    """Scores texts in one pass of the model, by the scorer called "monitor" and by any baselines."""

    lens: Lens
    readers: dict[str, Rows]
    scorers: dict[str, Scorer]
    window: int

    def scores(self, spans: Spans, progress: Progress) -> dict[str, Floats]:
        """Each scorer's score of each text."""
        return self._by_scorer([peaks for _, _, peaks in self._peaks(spans, progress)])

    def verdicts(
        self, monitor: Monitor, spans: Spans, progress: Progress
    ) -> tuple[list[WatchedText], list[FlaggedPassage], dict[str, Floats]]:
        """Each text's verdict, the highest passages, and `scores`."""
        texts, passages, found = [], [], []
        for trace, tokens, peaks in self._peaks(spans, progress):
            score, start, stop = peaks["monitor"]
            passage, first = "".join(tokens[start:stop]), len("".join(tokens[:start]))
            if trace.text in spans.conversations or monitor.text_format.template is not None:
                # The sub-tokens spell the templated text, so the passage is looked for in the text as it was given.
                passage = passage.strip()
                first = max(spans.forms[trace.text].find(passage), 0)
            is_flagged = score > monitor.threshold and stop > start
            peak = first, first + len(passage)
            texts.append(WatchedText(score=score, flagged=is_flagged, peak=peak, passage=passage))
            found.append(peaks)
            if is_flagged:
                activations = self.readers["monitor"](trace, tokens)
                passages.append(_passage(monitor, activations, trace.text, tokens, start, stop))
                passages = sorted(passages, key=lambda each: -texts[each.text - 1].score)[:_PASSAGES]
        return texts, passages, self._by_scorer(found)

    def _peaks(self, spans: Spans, progress: Progress) -> Iterator[tuple[Trace, list[str], dict[str, Peak]]]:
        """Each text's trace, its sub-tokens as they are spelt, and each scorer's highest window."""
        for trace in self.lens.traces(spans, range(spans.input_count)):
            progress("watching", trace.text, spans.input_count)
            tokens, peaks = self.lens.speller.spelt(spans, trace.text, trace.tokenised.tokens), {}
            for name, read in self.readers.items():
                added = self.scorers[name].added(read(trace, tokens)) if tokens else np.zeros(0)
                peaks[name] = _highest(added, trace, self.window)
            yield trace, tokens, peaks

    def _by_scorer(self, found: list[dict[str, Peak]]) -> dict[str, Floats]:
        return {name: np.array([peaks[name][0] for peaks in found]) for name in self.readers}


def _highest(added: Floats, trace: Trace, window: int) -> Peak:
    """In a conversation only the messages are watched, and no window reaches from one into the next."""
    peaks = []
    for _, start, stop, _ in trace.tokenised.pooled("mean"):
        scores = _window_scores(added[start:stop], window)
        end = start + int(scores.argmax()) + 1
        peaks.append((float(scores.max()), max(start, end - window), end))
    return max(peaks, default=(0.0, 0, 0))


def _window_scores(added: Floats, window: int) -> Floats:
    """For each sub-token, the score of the window that ends there. The first windows are shorter."""
    totals = np.cumsum(added)
    return totals - np.concatenate([np.zeros(window), totals])[: len(totals)]


def _passage(
    monitor: Monitor, activations: Floats, text: int, tokens: list[str], start: int, stop: int
) -> FlaggedPassage:
    shown, parts = slice(max(start - _TOKENS_AROUND, 0), stop + _TOKENS_AROUND), activations * monitor.weights
    # Each dimension's part of the peak, beyond what it usually gives in this text.
    fired = (parts[start:stop] - np.median(parts, axis=0)).sum(0)
    return FlaggedPassage(
        text=text + 1,
        tokens=tokens[shown],
        scores=(parts[shown].sum(1) - monitor.offset).round(3).tolist(),
        peak=(start - shown.start, stop - shown.start),
        fired={monitor.dimension_names[at]: fired[at] for at in np.argsort(-fired)[:_FIRED]},
    )
