"""A card as its reader sees it, on a page or in a figure: sentences, and texts in shaded runs."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import median

import regex

from probing.data.values import in_order
from probing.schema.cards import Card, Snippet, Spread
from probing.schema.results import Result

LEVELS = 5
_MOST_SPREADS = 8
# A correlation, or an AUROC on that scale, below which a card claims no direction.
_WEAK = 0.1


@dataclass(frozen=True)
class Run:
    """One sub-token, or the few that make up one character."""

    text: str
    activation: float | None = None
    level: int = 0
    """From −LEVELS to LEVELS, where 0 is not shaded."""
    is_example: bool = False


@dataclass(frozen=True)
class CardView:
    card: Card
    unit: str = "text"
    score: str = ""
    """The label of the score to which the dimension adds."""
    is_first: bool = True

    @property
    def adds_nothing(self) -> bool:
        """Whether its step leaves the score as it was, to two decimals. It then gets a line, and not a card."""
        return not self.is_first and self.card.added is not None and self.card.added < 0.005

    @property
    def verdict(self) -> str:
        card = self.card
        if (rho := card.correlation) is not None:
            trend = "no steady trend" if abs(rho) < _WEAK else "rises" if rho > 0 else "falls"
            return f"{trend} with the label, ρ {rho:z.2f}".replace("-", "−")
        if card.serves is None:
            return ""
        is_weak = card.auroc is not None and 2 * card.auroc - 1 < _WEAK
        verdict = f"{'not clearly ' * is_weak}high on {card.serves}" + (
            f", AUROC {card.auroc:.2f}" if card.auroc is not None else ""
        )
        low = min(card.aurocs, key=card.aurocs.__getitem__, default="")
        if len(card.aurocs) > 2 and 1 - card.aurocs[low] > (card.auroc or 0):
            verdict += f"; low on {low}, {card.aurocs[low]:.2f}"
        return verdict

    @property
    def gist(self) -> list[str]:
        """A few words or sub-tokens on which it is highest."""
        return list(dict.fromkeys([word.form for word in self.card.highest] or self.card.triggers))[:5]

    @property
    def facts(self) -> list[str]:
        card = self.card
        shares = {"sub-tokens": card.token_fires, f"{self.unit}s": card.fires}
        fires = " and ".join(
            f"{_share(share)} of {what}" for what, share in shares.items() if share is not None
        )
        facts = [f"Above 0 on {fires}."] * bool(fires)
        if card.added is not None:
            facts.insert(0, f"Its step adds {card.added:z.3f} to {self.score}.".replace("-", "−"))
        return facts

    @property
    def spreads(self) -> dict[str, Spread]:
        """Of many values, those with the highest and the lowest means. A number's ranges keep their order."""
        by_value = self.card.by_value
        if len(by_value) <= _MOST_SPREADS:
            return (
                {value: by_value[value] for value in in_order(list(by_value))}
                if self.card.serves
                else by_value
            )
        ranked = sorted(by_value.items(), key=lambda pair: -pair[1].mean)
        return dict(ranked[: _MOST_SPREADS // 2] + ranked[-_MOST_SPREADS // 2 :])

    @cached_property
    def scale(self) -> tuple[float, float]:
        """The activation that is not shaded, and how far from it the shade is darkest. One serves the whole card."""
        parts = [self.card, *filter(None, [self.card.elsewhere])]
        shown = (each for part in parts for each in (*part.top, *part.middle, *part.bottom))
        activations = [activation for snippet in shown for activation in snippet.activations] or [0]
        # The top texts outnumber the others, and would raise the median.
        usual = median([each for snippet in self.card.middle for each in snippet.activations] or activations)
        if self.card.fires is not None or self.card.token_fires is not None:
            usual = min(usual, 0)
        return usual, max(abs(each - usual) for each in activations)

    def runs(self, snippet: Snippet, letters: int, *, is_low: bool = False) -> list[Run]:
        """About so many letters, around the peak."""
        runs = self._whole_characters(snippet)
        own = [at for at, run in enumerate(runs) if run.is_example] or range(len(runs))
        peak = (min if is_low else max)(own, key=lambda at: runs[at].activation or 0)
        ends = list(accumulate(len(run.text) for run in runs))
        first = max(0, min(ends[peak] - letters // 2, ends[-1] - letters))
        start, stop = min(peak, bisect_right(ends, first)), max(peak + 1, bisect_right(ends, first + letters))
        before, after = start or snippet.start, stop < len(runs) or snippet.rest
        return [Run("…")] * bool(before) + runs[start:stop] + [Run("…")] * bool(after)

    def _whole_characters(self, snippet: Snippet) -> list[Run]:
        """A letter stays with its marks, and an emoji with its parts. They take the strongest of their shades."""
        (usual, reach), text = self.scale, "".join(snippet.tokens)
        letters = {letter.start() for letter in regex.finditer(r"\X", text)}
        offsets = [0, *accumulate(map(len, snippet.tokens))]
        starts = [
            at for at, token in enumerate(snippet.tokens) if not at or (token and offsets[at] in letters)
        ]
        (first, last), runs = snippet.example or (0, 0), []
        for start, stop in pairwise([*starts, len(snippet.tokens)]):
            strongest = max(snippet.activations[start:stop], key=lambda each: abs(each - usual), default=None)
            level = round(LEVELS * (strongest - usual) / reach) if reach and strongest is not None else 0
            shown = regex.sub(r"\r?\n", "↵", text[offsets[start] : offsets[stop]])
            runs.append(Run(shown, strongest, level, start < last and first < stop))
        return runs


def _share(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"


def card_views(cards: Sequence[Card], unit: str = "text", score: str = "") -> list[CardView]:
    """Of one result's cards, in the order selected."""
    return [CardView(card, unit, score, is_first=not step) for step, card in enumerate(cards)]


def views_of(result: Result) -> list[CardView]:
    return card_views(result.cards, result.unit, result.curves.lead.label)
