"""Dependency trees under construction, and their CoNLL-U."""

from dataclasses import dataclass, field
from typing import Self


@dataclass(eq=False)
class Node:
    """A word with all that depends on it."""

    form: str
    lemma: str
    upos: str
    features: dict[str, str] = field(default_factory=dict)
    relation: str = "root"
    head: "Node | None" = None
    left: list["Node"] = field(default_factory=list)
    right: list["Node"] = field(default_factory=list)

    def prepend(self, dependent: "Node", relation: str) -> Self:
        dependent.head, dependent.relation = self, relation
        self.left.insert(0, dependent)
        return self

    def append(self, dependent: "Node", relation: str) -> Self:
        dependent.head, dependent.relation = self, relation
        self.right.append(dependent)
        return self

    def words(self) -> list["Node"]:
        before = [word for dependent in self.left for word in dependent.words()]
        after = [word for dependent in self.right for word in dependent.words()]
        return [*before, self, *after]


def leaf(form: str, upos: str, **features: str) -> Node:
    return Node(form, form, upos, features)


def to_conllu(root: Node, sentence_id: str) -> str:
    words = root.words()
    rows, text = [], ""
    for number, word in enumerate(words, 1):
        form = word.form.capitalize() if number == 1 else word.form
        joined = number < len(words) and words[number].upos == "PUNCT"
        text += form if joined else f"{form} "
        feats = "|".join(f"{name}={value}" for name, value in sorted(word.features.items())) or "_"
        head = words.index(word.head) + 1 if word.head else 0
        misc = "SpaceAfter=No" if joined else "_"
        cells = (number, form, word.lemma, word.upos, "_", feats, head, word.relation, "_", misc)
        rows.append("\t".join(map(str, cells)))
    return "\n".join([f"# sent_id = {sentence_id}", f"# text = {text.rstrip()}", *rows, "", ""])
