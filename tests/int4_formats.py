"""Int4 layers as GPTQ and AWQ checkpoints store them, in NumPy, written from the formats' definitions."""

import numpy as np
from arrays import aligned

from cute_py.kernels import Int4Weights

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
INTERLEAVED = [2 * lane + pair + 8 * step for lane in range(4) for pair in range(2) for step in range(4)]


def words(codes, order=range(8)):
    """Each eight codes along the last axis in one uint32."""
    return sum(codes[..., at::8].astype(np.uint32) << np.uint32(4 * place) for place, at in enumerate(order))


class Layer:
    """Random ([batch,] N, K) weights. Their products with small integers are exact, unless a `step` is given."""

    def __init__(self, shape, group_size=128, zero_points=True, act_order=False, dtype=np.float16, seed=0, step=None):
        (*batches, rows, depth), random = shape, np.random.default_rng(seed)
        self.group_size, self.zero_points, self.act_order = group_size, zero_points, act_order
        columns = np.random.default_rng(depth).permutation(depth) if act_order else np.arange(depth)
        self.g_idx = (columns // (depth if group_size < 0 else group_size)).astype(np.int32)
        by_group = (*batches, self.g_idx.max() + 1, rows)
        self.codes = random.integers(0, 16, shape, np.uint8)
        self.zeros = random.integers(0, 16, by_group, np.uint8) if zero_points else np.full(by_group, 8, np.uint8)
        scales = random.integers(1, 8, by_group) / 4 if step is None else step * random.uniform(0.5, 1.5, by_group)
        self.scales = aligned(scales.astype(dtype))
        zeros, scales = (each[..., self.g_idx, :].swapaxes(-1, -2).astype("f8") for each in (self.zeros, self.scales))
        self.values = (self.codes - zeros) * scales

    def gptq(self, checkpoint_format="gptq"):
        qzeros = words(self.zeros) - np.uint32(0x1111_1111 if checkpoint_format == "gptq" else 0)
        qweight = aligned(words(self.codes).swapaxes(-1, -2).view(np.int32))
        return {"qweight": qweight, "qzeros": qzeros.view(np.int32), "scales": self.scales, "g_idx": self.g_idx}

    def awq(self):
        qweight, qzeros = (
            aligned(words(each, AWQ_ORDER).view("i4")) for each in (self.codes.swapaxes(-1, -2), self.zeros)
        )
        return {"qweight": qweight, "qzeros": qzeros, "scales": self.scales}

    def weights(self):
        order = np.argsort(self.g_idx, kind="stable").astype(np.int32)
        runs = self.codes[..., order].reshape(*self.codes.shape[:-1], self.codes.shape[-1] // 32, 32)
        stored = runs[..., INTERLEAVED].reshape(self.codes.shape)
        data, zeros = (
            aligned(stored[..., ::2] | stored[..., 1::2] << 4),
            aligned(self.zeros) if self.zero_points else None,
        )
        return Int4Weights(data, self.scales, zeros, self.group_size, aligned(order) if self.act_order else None)
