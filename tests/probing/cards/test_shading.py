"""Shaded text stays the user's text, in any script."""

import pytest

from probing.data.inputs import Spans
from probing.encoders.hf.lens import Speller
from probing.report.figures.cards import cards_figure
from probing.report.pages import cards_html
from probing.report.view import CardView
from probing.schema.cards import Card, Snippet
from tests.support.browser import open_tab
from tests.support.embedding import encoder_for
from tests.support.models import PYTHIA


def view_of(*texts):
    """Each text is its tokens, of which the second is the peak."""
    snippets = [
        Snippet(tokens=tokens, activations=[0, 4, *[0] * (len(tokens) - 2)], text=0, activation=1, rank=1)
        for tokens in texts
    ]
    return CardView(Card(name="L1.mlp.0", top=snippets))


def shaded(tokens, letters=100):
    view = view_of(tokens)
    return [(run.text, run.level) for run in view.runs(view.card.top[0], letters)]


@pytest.mark.parametrize("text", ["我的猫鼾睡了🦜", "Café  naïve\n x", "สวัสดีครับ", "مرحبا بالعالم"])
def test_sub_tokens_spell_their_text_with_its_offsets_or_without(text):
    tokenizer = encoder_for(PYTHIA)._model().tokenizer()
    (tokens,), speller = tokenizer.encode([text]), Speller(tokenizer)
    for written in (text, "a text whose tokens these are not"):
        parts = speller.spelt(Spans.of_whole_texts([written]), 0, tokens)
        assert ("".join(parts), len(parts)) == (text, len(tokens))


def test_a_character_is_shaded_whole_by_its_strongest_part():
    assert shaded(["猫", "", "", "狗"]) == [("猫", 5), ("狗", 0)]
    assert shaded(["ส", "ั", "ว"]) == [("สั", 5), ("ว", 0)]
    assert shaded(["👩", "\u200d", "🔬", "!"]) == [("👩\u200d🔬", 5), ("!", 0)]


def test_a_long_text_is_cut_around_its_peak():
    tokens = [" word"] * 90
    snippet = Snippet(tokens=tokens, activations=[at == 70 for at in range(90)], text=0, activation=1, rank=1)
    runs = CardView(Card(name="0", top=[snippet])).runs(snippet, 50)
    assert [run.level for run in runs].index(5) in (len(runs) // 2 - 1, len(runs) // 2)
    assert (runs[0].text, runs[-1].text, len(runs)) == ("…", "…", 12)


def test_right_to_left_text_runs_leftward_and_stays_joined_and_markup_stays_text():
    view = view_of(["مر", "حبا", " بالعالم"], ["<i>", "<script>alert(1)</script>"])
    plain = view.card.top[0].model_copy(update={"activations": [0, 0, 0]})
    view.card.top.append(plain)
    with open_tab(width=380) as tab:
        tab.page.set_content(cards_html([view], 1))
        shaded, markup, unshaded = tab.page.locator(".line p").all()
        extent = "p => { const r = new Range(); r.selectNodeContents(p); return r.getBoundingClientRect().toJSON() }"
        text, peak = shaded.evaluate(extent), shaded.locator(".s5").bounding_box()
        assert text["width"] == pytest.approx(unshaded.evaluate(extent)["width"], abs=1)
        assert text["right"] - peak["x"] - peak["width"] < peak["x"] - text["left"]
        assert markup.inner_text() == "<i><script>alert(1)</script>"
        assert tab.page.locator("script, i").count() == 0
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_figure_shades_the_peak_and_mirrors_right_to_left_text():
    (axes,) = cards_figure([view_of(["one", " $two$", " three"], ["אחת", " שתיים", " שלוש"])]).axes
    lefts = {text.get_text(): text.get_position()[0] for text in axes.texts}
    assert lefts["one"] < lefts["$two$"] < lefts["three"] < lefts["שלוש"] < lefts["שתיים"] < lefts["אחת"]
    assert [patch.get_x() for patch in axes.patches] == [lefts["$two$"], lefts["שתיים"]]
