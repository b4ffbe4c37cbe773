"""The backends, which turn IR into PTX and a cubin. `ctm_py` finds them by entry point."""
