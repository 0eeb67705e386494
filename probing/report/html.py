"""Self-contained HTML reports: no script and no request, so they open in any sandboxed frame."""

import base64
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from probing.data.values import in_order
from probing.report.card_view import CardView, card_views
from probing.wording import visible


def write_page(template: str, folder: Path, **content: Any) -> None:
    page = (
        _templates()
        .get_template(template)
        .render(content, settings=content["outcome"].settings.model_dump(mode="json"))
    )
    (folder / "report.html").write_text(page, encoding="utf-8")


def cards_html(views: Sequence[CardView], opened: int) -> str:
    """For a notebook."""
    return str(_templates().get_template("cards.html").module.section(views, opened))  # type: ignore[attr-defined]


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("probing.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        score=lambda number: "–" if number is None else f"{number:z.3f}".replace("-", "−"),
        brief=lambda number: f"{number:{'z.2f' if abs(number) >= 0.1 else 'z.2g'}}".replace("-", "−"),
        visible=visible,
        in_order=in_order,
        card_views=card_views,
        count_of=lambda number: f"{number:,}",
        as_json=lambda value: json.dumps(value, ensure_ascii=False),
        data_url=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
    )
    return templates
