"""An outcome as tables and remarks, which the terminal, a notebook, a report and MLflow each render."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from html import escape

from probing.stats.replicates import Estimate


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
        """For where there is room for neither links nor intervals."""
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
        return ' class="text"' * is_text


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
