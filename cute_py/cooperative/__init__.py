"""Scans, sorting and top-k over the threads of a warp or a block."""
