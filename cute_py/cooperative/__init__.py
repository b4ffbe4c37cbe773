"""Reductions, scans, sorting and top-k over the threads of a warp, a block or a cluster."""
