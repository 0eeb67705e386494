"""The cards of a stored probe's dimensions."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Literal

from probing.errors import DimprobeError
from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row, write_csv
from probing.report.view import CardView, Cell, Table, View, card_views, paragraphs
from probing.schema.cards import Card, CardsSettings, ResultCards
from probing.wording import excerpt, listing, shorten, visible

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWN = 3


class CardsOutcome(Outcome):
    """It is also a sequence of every result's cards in turn."""

    format_version: Literal[1] = 1
    settings: CardsSettings
    results: list[ResultCards]

    @property
    def cards(self) -> list[Card]:
        return [card for result in self.results for card in result.cards]

    def __getitem__(self, place: Any) -> Any:
        return self.cards[place]

    def __len__(self) -> int:
        return len(self.cards)

    def __iter__(self) -> Iterator[Card]:  # type: ignore[override]
        return iter(self.cards)

    def view(self) -> View:
        sections = self._sections()
        verdict = [_verdict(title, views[0]) for title, views in sections if views]
        tables = [Table(list(map(_line, views)), title) for title, views in sections]
        heading = f"{self.results[0].dataset} · {self.results[0].model}"
        return View(verdict, heading, tables, remarks=self.notes)

    def rows(self) -> list[Row]:
        """One for each card, without its texts."""
        scores = {"name", "serves", "auroc", "correlation", "added", "fires", "token_fires"}
        return [
            {"attribute": result.attribute, "place": result.place, "step": step}
            | card.model_dump(include=scores)
            | {name: " | ".join(getattr(card, name)) for name in ("triggers", "promotes", "suppresses")}
            for result in self.results
            for step, card in enumerate(result.cards, 1)
        ]

    def plot(self, *names: str) -> "Figure":
        """For print: the named cards, or the first three that add something."""
        from probing.report.figures.cards import cards_figure  # noqa: PLC0415 (Matplotlib)

        views = [view for _, views in self._sections() for view in views]
        by_name = {view.card.name: view for view in reversed(views)}
        if unknown := [name for name in names if name not in by_name]:
            raise DimprobeError(
                f"{unknown[0]} has no card. Choose among {listing([c.name for c in self], 20)}."
            )
        return cards_figure([by_name[name] for name in names] or _worth_drawing(views))

    def figures(self) -> "dict[str, Figure]":
        from probing.report.figures.cards import cards_figure  # noqa: PLC0415 (Matplotlib)

        return {
            f"{PurePath(result.folder).name}.pdf": cards_figure(
                _worth_drawing(views),
                f"{shorten(title, 80)}\n{shorten(result.dataset)}, {shorten(result.model)}",
            )
            for result, (title, views) in zip(self.results, self._sections(), strict=True)
        }

    def write(self, folder: Path) -> None:
        write_csv(folder / "cards.csv", self.rows())
        self._write_report(
            "cards_page.html", folder, f"Cards from {self.results[0].dataset}", sections=self._sections()
        )

    def metrics(self) -> Metrics:
        return {("cards",): len(self)}

    def tags(self) -> dict[str, Any]:
        return {"model_labelled": any(result.model_labelled for result in self.results)}

    def _sections(self) -> list[tuple[str, list[CardView]]]:
        """Each result's title and cards."""
        return [
            (
                _title(each),
                card_views(each.cards, each.unit, each.score),
            )
            for each in self.results
        ]

    def _repr_html_(self) -> str:
        from probing.report.pages import cards_html  # noqa: PLC0415 (Jinja)

        view = replace(self._view_in_python(), tables=[])
        return view.as_html(
            paragraphs([title]) + cards_html(views, _DRAWN) for title, views in self._sections()
        )


def _worth_drawing(views: list[CardView]) -> list[CardView]:
    return [view for view in views if not view.adds_nothing][:_DRAWN]


def _verdict(title: str, first: CardView) -> str:
    claims = [first.verdict] if first.verdict else []
    if first.gist:
        claims.append(f"peaks on {', '.join(map(_word, first.gist[:3]))}")
    if first.card.rank:
        claims.append(f"ranks {first.card.rank[0]:,} of {first.card.rank[1]:,} by itself")
    return f"{title}: the first is {first.card.name}" + "".join(f"; {claim}" for claim in claims) + "."


def _title(cards: ResultCards) -> str:
    attribute = f"{cards.attribute} (model-labelled)" if cards.model_labelled else cards.attribute
    return f"{attribute}, {cards.place}" if attribute else cards.place


def _line(view: CardView) -> dict[str, Cell]:
    listed = {"Highest on": view.gist, "Promotes": view.card.promotes}
    facts = {
        "In papers": view.card.in_papers,
        "Alone": view.verdict,
        "Rank": view.card.rank and view.card.rank[0],
    }
    cells: dict[str, Cell] = {"Dimension": view.card.name}
    cells |= {name: fact for name, fact in facts.items() if fact}
    return cells | {heading: " ".join(map(_word, texts[:4])) for heading, texts in listed.items() if texts}


def _word(text: str) -> str:
    return visible(excerpt(text, 20)).strip()
