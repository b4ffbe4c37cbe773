"""Pictures of layouts: a coloured table in the terminal, and SVG in notebooks and files."""
