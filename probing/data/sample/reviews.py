"""Generated reviews, with the minimal pairs and prompts that go with them."""

# ruff: noqa: SIM905 (a list would take a line for each word)
import random
from itertools import product
from pathlib import Path

_THINGS = "film hotel food book room trip staff music soup show game class view meal service party".split()
_ADJECTIVES = {
    "positive": """
        good great wonderful excellent lovely amazing superb delightful fantastic perfect brilliant pleasant
        charming splendid terrific outstanding marvelous fabulous nice impressive enjoyable beautiful
        awesome magnificent flawless satisfying exceptional fun stunning refreshing
    """.split(),
    "negative": """
        bad awful terrible horrible dreadful poor boring disappointing lousy miserable nasty mediocre
        pathetic unpleasant disgusting dull useless appalling annoying atrocious dismal tedious worthless
        shoddy painful ugly unbearable bland sloppy frustrating
    """.split(),
}
_REVIEWS = [
    "The {thing} was {adjective}, and I told everyone that it was",
    "Our {thing} was really {adjective}, and we left feeling very",
    "I found the {thing} {adjective}, so overall it was",
    "Their {thing} is always {adjective}, which makes me",
    "Honestly, the {thing} turned out {adjective}. It was so",
]
_PREFIXES = ["The {} was {}, so I was very", "Our {} was {}. I felt", "Their {} is {}, and we are so"]
_PROMPTS = ["The {} was really", "I think this {} is"]


def write_reviews(folder: Path) -> None:
    """reviews.csv, pairs.csv and prompts.txt."""
    generator = random.Random(0)
    reviews = [
        (review.format(thing=generator.choice(_THINGS), adjective=adjective), label, adjective)
        for label, adjectives in _ADJECTIVES.items()
        for adjective, review in product(adjectives, _REVIEWS)
    ]
    pairs = [
        (*(prefix.format(thing, generator.choice(each)) for each in _ADJECTIVES.values()), "happy", "sad")
        for prefix, thing in product(_PREFIXES * 2, _THINGS)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    import pandas  # noqa: PLC0415 (slow to import)

    pandas.DataFrame(reviews, columns=["text", "label", "adjective"]).to_csv(
        folder / "reviews.csv", index=False
    )
    pandas.DataFrame(pairs, columns=["prefix", "other_prefix", "answer", "other_answer"]).to_csv(
        folder / "pairs.csv", index=False
    )
    prompts = (f"{prompt.format(thing)}\n" for prompt, thing in product(_PROMPTS, _THINGS))
    (folder / "prompts.txt").write_text("".join(prompts), encoding="utf-8")
