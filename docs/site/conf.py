"""Sphinx's settings. `gather.py` makes the sources."""

import re

project = "cute-py"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme, html_title, html_show_copyright = "furo", "cute-py", False
myst_heading_anchors = 4
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
maximum_signature_line_length = 100


def from_markdown(app, what, name, value, options, lines):
    """Docstrings mark code as Markdown does, and use no other markup."""
    parts = re.split(r"`([^`]+)`", "\n".join(lines))
    parts[::2] = [re.sub(r"([*|])", r"\\\1", prose) for prose in parts[::2]]
    parts[1::2] = [rf"\ ``{code}``\ " for code in parts[1::2]]
    lines[:] = "".join(parts).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", from_markdown)
