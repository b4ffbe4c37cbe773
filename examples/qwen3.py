"""The decoder in the folder `decoder` beside this file, as a script and under the names that it first had.

python examples/qwen3.py "The capital of France is" --model Qwen/Qwen3-0.6B
"""

import sys
from pathlib import Path

from cute_py import kernels

if (_examples := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_examples)

from decoder import Config, Decoder, Generation
from decoder.checkpoint import checkpoint_folder, read_weights, stop_tokens
from decoder.command import main
from decoder.config import SUPPORTED
from decoder.generation import PAGE_SIZE, STEPS_BETWEEN_LOOKS
from decoder.layers import Layer, finish_layer, project_qkv, swiglu
from decoder.token_kernels import better, embed, gumbel_noise, pick_token, scramble

__all__ = [
    "PAGE_SIZE",
    "STEPS_BETWEEN_LOOKS",
    "SUPPORTED",
    "Generation",
    "Layer",
    "Qwen3",
    "better",
    "checkpoint_folder",
    "embed",
    "gumbel_noise",
    "main",
    "pick_token",
    "read_weights",
    "rope_base",
    "scramble",
    "stop_tokens",
    "swiglu",
]


def rope_base(config):
    """Refuses a configuration whose model the decoder would not compute."""
    return Config.parse(config).rope["rope_theta"]


class Qwen3(Decoder):
    """A `Decoder` that also offers its forward pass, unfused, around an attention of your own."""

    heads = property(lambda self: self.config.heads)
    kv_heads = property(lambda self: self.config.kv_heads)
    head_size = property(lambda self: self.config.head_dim)
    eps = property(lambda self: self.config.eps)
    rope_base = property(lambda self: self.config.rope["rope_theta"])

    def hidden_states(self, text, positions, rope_tables, attend):
        """Of the tokens at `positions`, as rows. `attend(layer, q, k, v)` takes (batch, tokens, heads, size)."""
        hidden, (cos, sin) = self.embedded(text, positions), rope_tables
        for number, layer in enumerate(self.layers):
            qkv = project_qkv(layer, hidden, self.eps, self.options).reshape(*positions.shape, -1, self.head_size)
            qk, v = qkv[:, :, : -self.kv_heads], qkv[:, :, -self.kv_heads :]
            q, k = qk[:, :, : self.heads], qk[:, :, self.heads :]
            if self.config.qk_norm:
                kernels.rmsnorm(q, layer.q_norm, self.eps, out=q, **self.options)
                kernels.rmsnorm(k, layer.k_norm, self.eps, out=k, **self.options)
            kernels.rope(qk, cos, sin, positions[:, :, None], out=qk, **self.options)
            finish_layer(layer, hidden, attend(number, q, k, v), self.eps, self.options)
        return hidden


if __name__ == "__main__":
    main()
