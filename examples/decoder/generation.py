"""Texts that grow by a token at each step.

A prompt goes through prefill attention. After that the text, its length and the cache all stay on the device, so one
`step` is the same launches every time, and on a GPU it is replayed as a CUDA graph.
"""

import math

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_py import kernels

from .layers import fill_cache, finish_layer, next_queries
from .rope import rope_tables
from .token_kernels import pick_token, picking_ctas

PAGE_SIZE = 16
STEPS_BETWEEN_LOOKS = 16  # on a GPU, since looking at the text waits for it


class Generation:
    """A batch of growing texts. It starts with one token after each prompt, and `logits` are what that was picked by.

    A text's last token, at `positions`, is the one that the cache does not hold yet.
    """

    def __init__(self, model, prompts, new_tokens, temperature=0.0, seed=0):
        config, batches = model.config, len(prompts)
        if not batches or not all(
            len(prompt) and all(0 <= t < config.vocabulary for t in prompt) for prompt in prompts
        ):
            raise ValueError(f"there must be prompts, each with one or more tokens from 0 to {config.vocabulary - 1}")
        if new_tokens < 1 or not 0 <= temperature < math.inf:
            raise ValueError(
                f"need 1 or more new tokens and a temperature of 0 or more, not {new_tokens}, {temperature}"
            )
        if not 0 <= seed <= ctm.Uint32.max:
            raise ValueError(f"the seed must be from 0 to {ctm.Uint32.max}, not {seed}")
        self.model, self.starts, self.most_new = model, list(map(len, prompts)), new_tokens
        self.sampling = temperature or None, seed, picking_ctas(config.vocabulary)
        pages = cute.ceil_div(max(self.starts) + new_tokens, PAGE_SIZE)
        text = np.zeros((batches, pages * PAGE_SIZE), np.int32)
        for row, prompt in zip(text, prompts, strict=True):
            row[: len(prompt)] = prompt
        self.text, self.lengths = model.array(text), model.array(np.array(self.starts, np.int32))
        self.positions = model.array(np.zeros((batches, 1), np.int32))
        self.page_table = model.array(np.arange(batches * pages, dtype=np.int32).reshape(batches, pages))
        shape = 2, batches * pages, PAGE_SIZE, config.kv_heads, config.head_dim
        self.caches = [tuple(ctm.empty(shape, model.dtype, like=self.text)) for _ in model.layers]
        self.logits = ctm.empty((batches, config.vocabulary), ctm.Float32, like=self.text)
        self.rope_tables = [*map(model.array, rope_tables(config.rope, config.head_dim, text.shape[1]))]
        for batch, length in enumerate(self.starts):
            self._prefill(slice(batch, batch + 1), length)
        self._pick()

    def _forward(self, rows, positions, attend):
        """Sets the logits of these texts from their tokens at `positions`."""
        model, tokens, page_table = self.model, positions.shape[1], self.page_table[rows]
        hidden = model.embedded(self.text[rows], positions)
        for layer, cache in zip(model.layers, self.caches, strict=True):
            finish_layer(layer, hidden, attend(layer, hidden, (*cache, page_table)), model.config.eps, model.options)
        model.logits(hidden[tokens - 1 :: tokens], self.logits[rows])

    def _prefill(self, row, length):
        model, config = self.model, self.model.config
        positions = model.array(np.arange(length, dtype=np.int32)[None])

        def attend(layer, hidden, paged):
            qkv = fill_cache(layer, hidden, self.rope_tables, paged, positions, config.eps, model.options).swapaxes(
                1, 2
            )
            q, k, v = qkv[:, : config.heads], qkv[:, config.heads : -config.kv_heads], qkv[:, -config.kv_heads :]
            out = ctm.empty((1, length, config.heads, config.head_dim), model.dtype, like=qkv)
            kernels.attention(q, k, v, causal=True, out=out.swapaxes(1, 2), **model.options)
            return out

        self._forward(row, positions, attend)

    def _pick(self):
        pick_token.launch(self.logits, self.text, self.lengths, self.positions, *self.sampling, **self.model.options)

    def step(self):
        """Adds a token to each text."""
        eps, options = self.model.config.eps, self.model.options

        def attend(layer, hidden, paged):
            q = next_queries(layer, hidden, self.rope_tables, paged, self.positions, eps, options)
            keys, values, table = paged
            return kernels.decode_attention(q, keys, values, table, self.lengths, **options)

        self._forward(slice(None), self.positions, attend)
        self._pick()

    def step_and_capture(self):
        """Takes one step, which builds the kernels, and returns a function that takes the next as a CUDA graph."""
        import torch

        self.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.text.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            self.step()
        return graph.replay

    def new_tokens(self):
        rows = zip(self.text.tolist(), self.starts, self.lengths.tolist(), strict=True)
        return [row[start:length] for row, start, length in rows]

    def stream(self, stop=()):
        """Takes all the steps, and meanwhile yields `new_tokens`, each cut before its first token that is in `stop`."""
        on_gpu, step, stop = getattr(self.text, "is_cuda", False), None, set(stop)
        while True:
            texts = self.new_tokens()
            ends = [next((at for at, token in enumerate(text) if token in stop), None) for text in texts]
            yield [text[:end] for text, end in zip(texts, ends, strict=True)]
            left = self.most_new - len(texts[0])
            if left <= 0 or None not in ends:
                return
            if not on_gpu:
                self.step()
            elif step is None:
                step = self.step_and_capture()
            else:
                for _ in range(min(left, STEPS_BETWEEN_LOOKS)):
                    step()
