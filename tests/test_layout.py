"""What docs/architecture.md promises of the tree, beyond what import-linter checks."""

import re
from collections import Counter
from pathlib import Path

PROJECT = Path(__file__).parents[1]
MODULES = [
    path for package in ("probing", "tasks", "service") for path in (PROJECT / package).rglob("[a-z]*.py")
]


def test_a_name_is_used_for_one_module_and_no_folder_passes_a_dozen():
    assert [name for name, count in Counter(path.name for path in MODULES).items() if count > 1] == []
    assert [folder for folder, count in Counter(path.parent for path in MODULES).items() if count > 12] == []


def test_the_architecture_page_names_every_package_and_nothing_that_is_gone():
    named = set(
        re.findall(r"`((?:probing|tasks|service)/[\w/.]*)`", (PROJECT / "docs/architecture.md").read_text())
    )
    assert [place for place in named if not (PROJECT / place).exists()] == []
    packages = {
        "/".join(path.relative_to(PROJECT).parts[:2]) + "/"
        for path in MODULES
        if path.parent.parent != PROJECT
    }
    assert packages - named == set()
