"""RoPE's tables. A long-context model slows some pairs down by `factor`, and each kind of scaling picks its own."""

import math

import numpy as np


def _ramp(values, start, stop):
    return np.clip((values - start) / (stop - start), 0, 1)


def _llama3(frequencies, rope):
    """Pairs that turn few times within the original context are slowed."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    return 1 - _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])


def _yarn(frequencies, rope):
    """The same, with a ramp over the pairs' numbers."""
    pairs, context = len(frequencies), rope["original_max_position_embeddings"]
    first, last = (
        pairs * math.log(context / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return _ramp(np.arange(pairs), first, last if last != first else last + 0.001)


def _yarn_amplitude(rope):
    def amplitude(weight):
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"])
    return amplitude(1)


# For each kind: how far each pair is slowed, from 0 to 1, and the settings that it needs.
SCALINGS = {
    "default": (lambda frequencies, rope: 0, ()),
    "linear": (lambda frequencies, rope: 1, ("factor",)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")),
    "yarn": (_yarn, ("factor", "original_max_position_embeddings")),
}


def rope_tables(rope, head_dim, positions):
    """Cosines and sines, as (positions, pairs) in f32."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    slowed = SCALINGS[rope["rope_type"]][0](frequencies, rope)
    angles = np.outer(np.arange(positions), frequencies * (1 - slowed + slowed / rope.get("factor", 1)))
    amplitude = _yarn_amplitude(rope) if rope["rope_type"] == "yarn" else 1
    return [(amplitude * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin)]
