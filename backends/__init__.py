"""The backends, which turn IR into PTX and a cubin. `ctm_py` finds them by entry point."""

__cute_internal__ = True  # errors point past this package, at the user's line
