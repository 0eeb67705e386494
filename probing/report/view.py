"""An outcome as its reader sees it, in a terminal, a notebook, a report or MLflow: sentences, tables and cards."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from itertools import accumulate, pairwise
from statistics import median

import regex

from probing.data.values import in_order
from probing.schema.cards import Card, Snippet, Spread
from probing.schema.results import Result
from probing.stats.aggregates import Estimate


@dataclass(frozen=True)
class Link:
    text: str
    address: str


Cell = str | int | float | Estimate | Link | None


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Cell]]
    """Cells by heading. A row may lack a column, and a narrow table breaks a heading at its newline."""
    title: str = ""
    caption: str = ""

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    @property
    def labels(self) -> list[str]:
        """The headings, each on one line."""
        return [heading.replace("\n@", "@").replace("\n", " ") for heading in self.headings]

    def plain_rows(self) -> list[list[str | int | float | None]]:
        """The rows without links or intervals, for where there is no room for them."""
        headings = self.headings
        return [[_plain(row.get(heading)) for heading in headings] for row in self.rows]

    def __str__(self) -> str:
        lines = [self.labels, *([as_text(cell) for cell in row] for row in self.plain_rows())]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = ("  ".join(map(str.rjust, line, widths)) for line in lines)
        return "\n".join(filter(None, [self.title, *aligned, self.caption]))

    def __html__(self) -> str:
        """Jinja calls this too."""
        kinds = {heading: self._alignment(heading) for heading in self.headings}
        head = "".join(
            f"<th{kind}>{escape(label)}</th>" for label, kind in zip(self.labels, kinds.values(), strict=True)
        )
        body = "".join(
            f"<tr>{''.join(f'<td{kind}>{_as_html(row.get(name))}</td>' for name, kind in kinds.items())}</tr>\n"
            for row in self.rows
        )
        table = f'<div class="wide"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'
        return paragraphs([self.title]) + table + paragraphs([self.caption], "quiet")

    def _alignment(self, heading: str) -> str:
        is_text = any(isinstance(row.get(heading), str | Link) for row in self.rows)
        return ' class="text"' if is_text else ""


@dataclass(frozen=True)
class View:
    """An outcome as people read it, in the order of these fields."""

    verdict: list[str]
    """The answer in a sentence, or one for each attribute."""
    heading: str
    tables: list[Table]
    findings: list[str] = field(default_factory=list)
    """The rest of the answer that is in sentences."""
    remarks: list[str] = field(default_factory=list)
    """Notes and warnings, which a terminal keeps off stdout."""

    def __str__(self) -> str:
        sentences = "\n".join([*self.findings, *self.remarks])
        parts = ["\n".join(self.verdict), self.heading, *map(str, self.tables), sentences]
        return "\n\n".join(filter(None, parts))

    def as_html(self, pictures: Iterable[str] = ()) -> str:
        """`pictures` are HTML, and follow the findings."""
        verdict = (f"<p><strong>{escape(sentence)}</strong></p>" for sentence in self.verdict)
        tables = (table.__html__() for table in self.tables)
        below = [paragraphs(self.findings), *pictures, paragraphs(self.remarks)]
        return "\n".join([*verdict, paragraphs([self.heading]), *tables, *below])


def left_out(skipped: Mapping[str, int], unit: str) -> list[str]:
    return [f"{unit.title()}s left out ({reason}): {count:,}" for reason, count in skipped.items()]


def as_text(cell: Cell) -> str:
    plain = _plain(cell)
    return "–" if plain is None else f"{plain:z.3f}" if isinstance(plain, float) else str(plain)


def _plain(cell: Cell) -> str | int | float | None:
    return cell.mean if isinstance(cell, Estimate) else cell.text if isinstance(cell, Link) else cell


def _as_html(cell: Cell) -> str:
    if isinstance(cell, Link):
        return f'<a href="{escape(cell.address)}">{escape(cell.text)}</a>'
    if isinstance(cell, Estimate) and cell.low is not None:
        return f"{_as_html(cell.mean)} <small>[{_as_html(cell.low)}, {_as_html(cell.high)}]</small>"
    return escape(cell) if isinstance(cell, str) else as_text(cell).replace("-", "−")


def paragraphs(texts: Iterable[str], kind: str = "") -> str:
    opening = f'<p class="{kind}">' if kind else "<p>"
    return "".join(f"{opening}{escape(text)}</p>" for text in texts if text)


def with_bounds(mean: float, interval: tuple[float, float] | None) -> Estimate:
    low, high = interval or (None, None)
    return Estimate(mean=mean, low=low, high=high)


LEVELS = 5
_MOST_SPREADS = 8
# A card claims no direction below this correlation, or this value of 2 × AUROC − 1.
_WEAK = 0.1


@dataclass(frozen=True)
class Shaded:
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
    def is_pictured(self) -> bool:
        """Whether its examples are pictures or recordings."""
        return any(each.picture for each in self.card.top)

    @property
    def adds_nothing(self) -> bool:
        """Whether its step leaves the score as it was, to two decimals. It then gets a line, and not a card."""
        return not self.is_first and self.card.added is not None and self.card.added < 0.005

    @property
    def verdict(self) -> str:
        card = self.card
        if (rho := card.correlation) is not None:
            trend = (
                "no clear trend" if abs(rho) < _WEAK or not card.is_clear else "rises" if rho > 0 else "falls"
            )
            return f"{trend} with the label, ρ {rho:z.2f}".replace("-", "−")
        if card.serves is None:
            return ""
        is_weak = not card.is_clear or (card.auroc is not None and 2 * card.auroc - 1 < _WEAK)
        verdict = f"{'not clearly high' if is_weak else 'high'} on {card.serves}" + (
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
        facts = [f"Above 0 on {fires}."] if fires else []
        if card.rank:
            facts.insert(0, f"By itself it ranks {card.rank[0]:,} of {card.rank[1]:,}.")
        if card.added is not None:
            facts.insert(0, f"Its step adds {card.added:z.3f} to {self.score}.".replace("-", "−"))
        return facts

    @property
    def spreads(self) -> dict[str, Spread]:
        """The spreads to draw. Of many values, those with the highest and lowest means.

        A number's ranges keep their order.
        """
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
        """The activation that is unshaded, and the distance from it at which the shade is darkest, for the whole
        card.
        """
        parts = [self.card, *filter(None, [self.card.elsewhere])]
        shown = (each for part in parts for each in (*part.top, *part.middle, *part.bottom))
        activations = [activation for snippet in shown for activation in snippet.activations] or [0]
        # The top texts outnumber the others, and would raise the median.
        usual = median([each for snippet in self.card.middle for each in snippet.activations] or activations)
        if self.card.fires is not None or self.card.token_fires is not None:
            usual = min(usual, 0)
        return usual, max(abs(each - usual) for each in activations)

    def runs(self, snippet: Snippet, letters: int, *, is_low: bool = False) -> list[Shaded]:
        """The shaded pieces of a snippet, cut to about so many letters around its peak."""
        runs = self._whole_characters(snippet)
        own = [at for at, run in enumerate(runs) if run.is_example] or range(len(runs))
        peak = (min if is_low else max)(own, key=lambda at: runs[at].activation or 0)
        ends = list(accumulate(len(run.text) for run in runs))
        first = max(0, min(ends[peak] - letters // 2, ends[-1] - letters))
        start, stop = min(peak, bisect_right(ends, first)), max(peak + 1, bisect_right(ends, first + letters))
        before, after = start or snippet.start, stop < len(runs) or snippet.rest
        shown = runs[start:stop]
        if before:
            shown.insert(0, Shaded("…"))
        if after:
            shown.append(Shaded("…"))
        return shown

    def _whole_characters(self, snippet: Snippet) -> list[Shaded]:
        """Join the sub-tokens that make up one character, such as a letter and its marks.

        It takes their strongest shade.
        """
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
            runs.append(Shaded(shown, strongest, level, start < last and first < stop))
        return runs


def _share(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"


def card_views(cards: Sequence[Card], unit: str = "text", score: str = "") -> list[CardView]:
    """Views of one result's cards, in the order selected."""
    return [CardView(card, unit, score, is_first=not step) for step, card in enumerate(cards)]


def views_of(result: Result) -> list[CardView]:
    return card_views(result.cards, result.unit, result.curves.lead.label)
