"""A page and tables that compare runs."""

# A report is one file of each of these kinds, all with the same stem.
SUFFIXES = (".html", ".md", ".csv", ".tex")
