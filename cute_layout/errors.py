"""The one exception of the layout algebra."""


class LayoutError(ValueError):
    """An operation has no lawful answer, or its input is no layout."""
