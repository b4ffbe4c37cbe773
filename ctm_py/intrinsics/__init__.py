"""The GPU's threads, barriers, fences and memory, as a kernel calls them. Each is re-exported by `ctm_py`."""
