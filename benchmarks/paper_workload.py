"""How much work the paper's whole study is, estimated from its token counts and the dev files at hand."""

import pandas
from tokenizers import Tokenizer

from benchmarks.harness import print_table, treebank
from probing.data.dataset import SPLITS
from probing.schema.probe_request import MBERT
from tests.support.treebanks import load

WIDTHS = (768, 300)
STEPS = 50


def main() -> None:
    folder = treebank("UD_English").parent
    counts = pandas.read_csv(folder.parents[1] / "expected" / "counts.tsv", sep="\t")
    tasks = counts.groupby(["language", "attribute"]).agg(
        train=("train", "sum"), dev=("dev", "sum"), size=("dev", "size")
    )
    languages = tasks.groupby("language").max()
    tokenizer = Tokenizer.from_pretrained(MBERT)
    for language in languages.index:
        if (source := folder / f"UD_{language}").is_dir():
            dataset = load(str(source))
            in_dev = dataset.split[dataset.spans.starts[:-1]] == SPLITS.index("dev")
            dev = [words for words, wanted in zip(dataset.spans.by_text(), in_dev, strict=True) if wanted]
            labelled = languages.loc[language, "dev"]
            languages.loc[language, "words"] = sum(map(len, dev)) / labelled
            languages.loc[language, "pieces"] = (
                sum(map(len, tokenizer.encode_batch(dev, is_pretokenized=True))) / labelled
            )
    # Per token of a language's commonest attribute. Test splits are taken to be the size of dev.
    ratios = languages[["words", "pieces"]].fillna(languages[["words", "pieces"]].median())
    words, pieces = ratios.mul(languages["train"] + 2 * languages["dev"], axis=0).sum()
    cells = (tasks["size"] * tasks["dev"]).sum() * sum(WIDTHS) * STEPS
    czech = tasks.loc["Czech", "Case"]
    print_table(
        ["Work", "Amount"],
        [
            ["Languages; attributes", f"{len(languages)}; {len(tasks)}"],
            ["Words", f"{words / 1e6:.1f} million"],
            ["mBERT sub-tokens", f"{pieces / 1e6:.1f} million"],
            [
                "Sweep, both models",
                f"{cells / (czech['size'] * czech['dev'] * WIDTHS[0] * STEPS):.0f}× Czech Case",
            ],
            ["Training tokens, each model", f"{tasks['train'].sum() / czech['train']:.0f}× Czech Case"],
        ],
    )


if __name__ == "__main__":
    main()
