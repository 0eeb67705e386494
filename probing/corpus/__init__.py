"""Finding and reading treebanks, label schemas, splits and eligibility."""
