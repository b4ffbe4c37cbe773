"""A Qwen3 decoder whose every step on the device is a cute-py kernel. It needs the `models` extra.

    python examples/qwen3.py "The capital of France is" --model Qwen/Qwen3-0.6B

A prompt goes through prefill attention. After that the text, its length and the cache all stay on the device, so one
`step` is the same launches every time, and on a GPU it is replayed as a CUDA graph.
"""

import argparse
import functools
import json
import math
import operator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_py import kernels

PAGE_SIZE = 16
STEPS_BETWEEN_LOOKS = 16  # on a GPU, since looking for the end of the text waits for it
SUPPORTED = {"model_type": "qwen3", "hidden_act": "silu", "attention_bias": False, "use_sliding_window": False}


@ctm.kernel(block=128)
def embed(table: cute.Tensor, text: cute.Tensor, positions: cute.Tensor, out: cute.TensorMut):
    """out[b, t] = table[text[b, positions[b, t]]], with a block for each."""
    ctm.require_tensor(text, shape=(positions.shape[0], None))
    ctm.require_tensor(out, shape=(*positions.shape, table.shape[1]))
    ctm.launch_with(grid=positions.size)
    place = cute.idx2crd(ctm.block.index(), positions.shape)
    cute.follow_previous_kernel()

    position = positions[place]
    assert 0 <= position < text.shape[1], "a position lies outside the text"
    token = text[place[0], position]
    assert 0 <= token < table.shape[0], "a token lies outside the vocabulary"
    for vector in range(ctm.thread.index(), cute.ceil_div(table.shape[1], 8), ctm.block.size()):
        cute.copy(table[token, :].local_tile(8, vector), out[(*place, None)].local_tile(8, vector))


def scramble(bits):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * ctm.Uint32(factor)
    return bits ^ (bits >> 16)


def gumbel_noise(key, token):
    uniform = (ctm.Float32(scramble(key ^ scramble(ctm.Uint32(token))) >> 9) + 0.5) * 2.0**-23
    return -ctm.math.fast.log(-ctm.math.log(uniform))


def better(a, b):
    """Of two (score, token) pairs. A tie goes to the lower token."""
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return ctm.where(wins, a[0], b[0]), ctm.where(wins, a[1], b[1])


@ctm.kernel(block=512)
def pick_token(
    logits: cute.Tensor,
    text: cute.TensorMut,
    lengths: cute.TensorMut,
    positions: cute.TensorMut,
    temperature: ctm.Float32 | None,
    seed: ctm.Uint32,
):
    """Appends the likeliest token to each text, or draws one: the largest logit after adding Gumbel noise."""
    batches, vocabulary = logits.shape
    ctm.require_tensor(text, shape=(batches, None))
    ctm.require_tensor(lengths, shape=(batches,))
    ctm.require_tensor(positions, shape=(batches, 1))
    ctm.launch_with(grid=batches)
    batch, threads = ctm.block.index(), cute.TiledCopy(ctm.block.size(), 4)
    cute.follow_previous_kernel()

    length, best, width = lengths[batch], (ctm.Float32(-math.inf), ctm.Int32(0)), 16 * ctm.block.size()
    key = scramble(scramble(scramble(seed) + ctm.Uint32(batch)) + ctm.Uint32(length))
    for piece in range(cute.ceil_div(vocabulary, width)):
        mine = threads.partition(logits[batch, :].local_tile(width, piece))
        scores, tokens = mine.load(mine.in_bounds(), -math.inf), mine.coordinates().load()[1]
        if temperature is not None:
            scores += cute.apply(gumbel_noise, key, tokens) * temperature
        for candidate in zip(scores, tokens.to(ctm.Int32), strict=True):
            best = better(candidate, best)
    _, token = cute.block_reduce(best, better)
    if ctm.thread.index() == 0:
        assert length < text.shape[1], "the text is full"
        text[batch, length], positions[batch, 0], lengths[batch] = token, length, length + 1


def swiglu(up, gate):
    return kernels.silu(gate) * up


class Layer(NamedTuple):
    """Matrices are (outputs, inputs), as in the checkpoint."""

    attention_norm: object
    qkv: object
    q_norm: object
    k_norm: object
    attention_out: object
    mlp_norm: object
    up: object
    gate: object
    down: object


def checkpoint_folder(name):
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(name), allow_patterns=["*.json", "*.safetensors"]))


def read_weights(folder):
    from safetensors.numpy import load_file

    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]
    return {name: weight for file in files for name, weight in load_file(folder / file).items()}


def stop_tokens(folder):
    files = [file for name in ("config", "generation_config") if (file := folder / f"{name}.json").exists()]
    listed = (np.ravel(json.loads(file.read_text()).get("eos_token_id")).tolist() for file in files)
    return {token for tokens in listed for token in tokens} - {None}


def rope_base(config):
    """Refuses a configuration whose model this one would not compute."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    found = {**config, "rope_type": rope.get("rope_type", rope.get("type")), "model_type": config.get("model_type", "")}
    for name, wanted in {**SUPPORTED, "rope_type": "default", "quantization_config": None}.items():
        if found.get(name) not in (None, wanted):
            raise ValueError(f"this decoder needs {name} = {wanted!r}, but the checkpoint has {found[name]!r}")
    return rope.get("rope_theta") or config["rope_theta"]


class Qwen3:
    """`weights` are NumPy arrays under the checkpoint's names. `options` are those of a launch.

    With a `torch_device` all arrays are torch tensors there. On the host they run in the simulator.
    """

    def __init__(self, config, weights, torch_device=None, dtype="bf16", **options):
        self.torch_device, self.options = torch_device, options
        self.dtype, self.rope_base = ctm.as_dtype(dtype).numpy, rope_base(config)
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_size, self.eps = config["head_dim"], config["rms_norm_eps"]

        def weight(*names):
            parts = [f"{name}.weight" for name in names]
            if missing := [part for part in parts if part not in weights]:
                raise ValueError(f"the checkpoint has no {missing[0]}")
            return self.array(np.concatenate([weights[part].astype(self.dtype, copy=False) for part in parts]))

        def layer(prefix):
            parts = (
                weight(f"{prefix}.input_layernorm"),
                weight(*(f"{prefix}.self_attn.{part}_proj" for part in "qkv")),
                *(weight(f"{prefix}.self_attn.{part}") for part in ("q_norm", "k_norm", "o_proj")),
                weight(f"{prefix}.post_attention_layernorm"),
                *(weight(f"{prefix}.mlp.{part}_proj") for part in ("up", "gate", "down")),
            )
            return Layer(*parts)

        self.layers = [layer(f"model.layers.{number}") for number in range(config["num_hidden_layers"])]
        self.embedding, self.final_norm = weight("model.embed_tokens"), weight("model.norm")
        self.unembedding = self.embedding if config.get("tie_word_embeddings") else weight("lm_head")

    @classmethod
    def load(cls, name, **keywords):
        """From a folder, or by its name on the Hugging Face hub."""
        folder = checkpoint_folder(name)
        config = json.loads((folder / "config.json").read_text())
        rope_base(config)
        return cls(config, read_weights(folder), **keywords)

    def array(self, values):
        """A NumPy array, moved to where the model is."""
        if self.torch_device is None:
            return values
        import torch

        return torch.from_numpy(values.view(np.uint8)).view(getattr(torch, values.dtype.name)).to(self.torch_device)

    def hidden_states(self, text, positions, rope_tables, attend):
        """Of the tokens at `positions`, as rows. `attend(layer, q, k, v)` takes (batch, tokens, heads, size)."""
        gemm, rmsnorm, rope = (
            functools.partial(kernel, **self.options) for kernel in (kernels.gemm, kernels.rmsnorm, kernels.rope)
        )
        shape, rows = tuple(positions.shape), math.prod(positions.shape)
        hidden = ctm.empty((*shape, self.embedding.shape[1]), self.dtype, like=self.embedding)
        embed.launch(self.embedding, text, positions, hidden, **self.options)
        hidden = hidden.reshape(rows, -1)
        for number, layer in enumerate(self.layers):
            qkv = gemm(rmsnorm(hidden, layer.attention_norm, self.eps), layer.qkv.T).reshape(*shape, -1, self.head_size)
            qk, v = qkv[:, :, : -self.kv_heads], qkv[:, :, -self.kv_heads :]
            q, k = qk[:, :, : self.heads], qk[:, :, self.heads :]
            rmsnorm(q, layer.q_norm, self.eps, out=q)
            rmsnorm(k, layer.k_norm, self.eps, out=k)
            rope(qk, *rope_tables, positions[:, :, None], out=qk)
            gemm(attend(number, q, k, v).reshape(rows, -1), layer.attention_out.T, operator.add, hidden, out=hidden)
            inner = gemm(rmsnorm(hidden, layer.mlp_norm, self.eps), layer.up.T, swiglu, gate=layer.gate.T)
            gemm(inner, layer.down.T, operator.add, hidden, out=hidden)
        return hidden

    def logits(self, hidden, out):
        normed = kernels.rmsnorm(hidden, self.final_norm, self.eps, **self.options)
        kernels.gemm(normed, self.unembedding.T, out=out, **self.options)

    def generate(self, prompts, new_tokens, temperature=0.0, seed=0, stop=()):
        """For each prompt, a list of tokens, up to `new_tokens` more. They end before the first that is in `stop`."""
        texts = Generation(self, prompts, new_tokens, temperature, seed)
        left, on_gpu = new_tokens - 1, getattr(self.embedding, "is_cuda", False)
        step = texts.step
        if on_gpu and left:
            step, left = texts.step_and_capture(), left - 1
        for number in range(left):
            looks = stop and (not on_gpu or number % STEPS_BETWEEN_LOOKS == 0)
            if looks and all(set(tokens) & set(stop) for tokens in texts.new_tokens()):
                break
            step()
        return [new[: min(map(new.index, set(new) & set(stop)), default=None)] for new in texts.new_tokens()]


class Generation:
    """A batch of growing texts. It starts with one token after each prompt, and `logits` are what that was picked by.

    A text's last token, at `positions`, is the one that the cache does not hold yet.
    """

    def __init__(self, model, prompts, new_tokens, temperature=0.0, seed=0):
        batches, vocabulary = len(prompts), model.unembedding.shape[0]
        if not batches or not all(len(prompt) and all(0 <= t < vocabulary for t in prompt) for prompt in prompts):
            raise ValueError(f"there must be prompts, each with one or more tokens from 0 to {vocabulary - 1}")
        if new_tokens < 1 or not 0 <= temperature < math.inf:
            raise ValueError(
                f"need 1 or more new tokens and a temperature of 0 or more, not {new_tokens}, {temperature}"
            )
        self.model, self.starts, self.sampling = model, list(map(len, prompts)), (temperature or None, seed)
        pages = cute.ceil_div(max(self.starts) + new_tokens, PAGE_SIZE)
        text = np.zeros((batches, pages * PAGE_SIZE), np.int32)
        for row, prompt in zip(text, prompts, strict=True):
            row[: len(prompt)] = prompt
        self.text, self.lengths = model.array(text), model.array(np.array(self.starts, np.int32))
        self.positions = model.array(np.zeros((batches, 1), np.int32))
        self.page_table = model.array(np.arange(batches * pages, dtype=np.int32).reshape(batches, pages))
        shape = 2, batches * pages, PAGE_SIZE, model.kv_heads, model.head_size
        self.caches = [tuple(ctm.empty(shape, model.dtype, like=self.text)) for _ in model.layers]
        self.logits = ctm.empty((batches, vocabulary), ctm.Float32, like=self.text)
        frequencies = model.rope_base ** -(np.arange(0, model.head_size, 2) / model.head_size)
        angles = np.outer(np.arange(text.shape[1]), frequencies)
        self.rope_tables = [model.array(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
        for batch, length in enumerate(self.starts):
            self._prefill(slice(batch, batch + 1), length)
        self._pick()

    def _prefill(self, row, length):
        model, positions = self.model, self.model.array(np.arange(length, dtype=np.int32)[None])

        def attend(layer, q, k, v):
            k_cache, v_cache = self.caches[layer]
            kernels.append_to_cache(k, v, k_cache, v_cache, self.page_table[row], positions, **model.options)
            out = ctm.empty(tuple(q.shape), model.dtype, like=q)
            q, k, v, by_head = (tensor.swapaxes(1, 2) for tensor in (q, k, v, out))
            kernels.attention(q, k, v, causal=True, out=by_head, **model.options)
            return out

        model.logits(model.hidden_states(self.text[row], positions, self.rope_tables, attend)[-1:], self.logits[row])

    def _pick(self):
        pick_token.launch(self.logits, self.text, self.lengths, self.positions, *self.sampling, **self.model.options)

    def step(self):
        """Adds a token to each text."""
        model = self.model

        def attend(layer, q, k, v):
            k_cache, v_cache = self.caches[layer]
            paged = k_cache, v_cache, self.page_table
            kernels.append_to_cache(k, v, *paged, self.positions, **model.options)
            return kernels.decode_attention(q[:, 0], *paged, self.lengths, **model.options)

        model.logits(model.hidden_states(self.text, self.positions, self.rope_tables, attend), self.logits)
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


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Continues each prompt with a Qwen3 model.")
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="the most to add")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=("bf16", "f16"), default="bf16")
    options = parser.parse_args(arguments)
    from tokenizers import Tokenizer

    if ctm.gpu_target() is None:
        print("There is no GPU, so the kernels run in the simulator, which suits only tiny models.")
    try:
        folder = checkpoint_folder(options.model)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        model = Qwen3.load(folder, torch_device="cuda" if ctm.gpu_target() else None, dtype=options.dtype)
        prompts = [tokenizer.encode(prompt).ids for prompt in options.prompts]
        texts = model.generate(prompts, options.tokens, options.temperature, options.seed, stop_tokens(folder))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{options.model}: {error}\n")
    for prompt, tokens in zip(prompts, texts, strict=True):
        print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    main()
