"""Small files for the manual's pieces of research."""

import pandas

from tests.support.media import save_pictures

CAPITALS = """
    France:Paris Germany:Berlin Italy:Rome Spain:Madrid Japan:Tokyo China:Beijing Canada:Ottawa Russia:Moscow
    Poland:Warsaw Egypt:Cairo Peru:Lima Sweden:Stockholm Greece:Athens Ireland:Dublin Portugal:Lisbon Norway:Oslo
    Kenya:Nairobi Afghanistan:Kabul Algeria:Algiers Cuba:Havana Denmark:Copenhagen Finland:Helsinki Iran:Tehran
    Hungary:Budapest Thailand:Bangkok
"""


def write_recipe_files(folder, test_data):
    places = [each.split(":") for each in CAPITALS.split()]
    questions = [(f"What is the capital of {country}?", capital) for country, capital in places]
    # No reply will hold this answer, so these are the wrong ones.
    questions += [(f"How many people live in {capital}?", "12,345") for _, capital in places[:12]]
    pandas.DataFrame(questions, columns=["question", "answer"]).to_csv(folder / "questions.csv", index=False)

    languages = pandas.read_csv(test_data / "labelled/sib200-languages/languages.csv")
    languages.groupby("language").head(12).to_csv(folder / "languages.csv", index=False)

    headlines = pandas.read_csv(test_data / "sparse-probes/classes/105_click_bait.csv").drop_duplicates(
        "prompt"
    )
    headlines = (
        headlines[["prompt", "target"]].set_axis(["text", "label"], axis=1).sample(frac=1, random_state=0)
    )
    headlines[:80].to_csv(folder / "headlines.csv", index=False)
    headlines[80:120].to_csv(folder / "documents.csv", index=False)
    headlines[120:].query("label == 'factual'")[["text"]][:100].to_csv(folder / "ordinary.csv", index=False)
    save_pictures(folder / "clothes", 12)
