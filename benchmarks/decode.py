"""Decode attention beside a copy of as many bytes, and examples/decoder beside a copy and `transformers`."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cute_py import kernels
from examples.decoder import Decoder, Generation

from .timing import Result, check, gpu_seconds, poisoned

PAGE_SIZE, KV_HEADS, GROUP = 16, 8, 4
CASES = {  # the lengths and the head size
    "16 × 8192 keys, head 128": ([8192] * 16, 128),
    "16 × 8192 keys, head 64": ([8192] * 16, 64),
    "1 × 65536 keys, head 128": ([65536], 128),
    "256 × 1024 keys, head 128": ([1024] * 256, 128),
    "16 × 1024 to 16384 keys, head 128": (range(1024, 16385, 1024), 128),
}
QWEN3_0_6B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 5e5,
}
LLAMA_3_2_1B = {
    **LLAMA_3_8B,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
PROMPT_TOKENS, LONG_PROMPT_TOKENS, STEPS, ROUNDS = 128, 4096, 16, 3
_LOGITS_TOLERANCE = 0.05  # both sides round to bf16 in each of up to 32 layers
# cuDNN's attention would make a new plan at every step of a growing cache.
_WITHOUT_PLANS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def paged_problem(lengths: Sequence[int], size: int) -> tuple[torch.Tensor, ...]:
    """The arguments of `decode_attention` in bf16, with shuffled pages."""
    batches, pages = len(lengths), max(lengths) // PAGE_SIZE
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    table = torch.randperm(batches * pages, dtype=torch.int32, device="cuda").view(batches, pages)
    counts = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    return (
        random(batches, KV_HEADS * GROUP, size),
        *random(2, batches * pages, PAGE_SIZE, KV_HEADS, size),
        table,
        counts,
    )


def exact_decode(q: Any, k_cache: Any, v_cache: Any, table: Any, lengths: Any) -> torch.Tensor:
    def attend(query: Any, pages: Any, length: int) -> Any:
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1).float() for cache in (k_cache, v_cache))
        scores = query.float().unflatten(0, (KV_HEADS, GROUP)) @ k.mT * q.shape[2] ** -0.5
        return (scores.softmax(-1) @ v).flatten(0, 1)

    return torch.stack([*map(attend, q, table, lengths.tolist())])


def _cache_bandwidth(name: str, lengths: Sequence[int], size: int) -> Result:
    arguments = paged_problem(lengths, size)
    out, read = poisoned(*arguments[0].shape, dtype=torch.bfloat16), sum(lengths) * 2 * KV_HEADS * size * 2
    ours = functools.partial(kernels.decode_attention, *arguments, out=out)
    check(name, ours(), exact_decode(*arguments))
    source, destination = torch.randn(2, read // 4, dtype=torch.bfloat16, device="cuda")
    return Result(name, "copy", *gpu_seconds(ours, lambda: torch.neg(source, out=destination)), read / 1e12, "TB/s")


def _seconds_per_step(*steps: Callable[[], Any]) -> list[float]:
    """By the wall clock, since the host's time counts for a model that runs without a graph."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(ROUNDS):
        for times, step in zip(samples, steps, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / STEPS)
    return [*map(statistics.median, samples)]


class _Peer:
    """Greedy steps of a `transformers` model, without the rest of what its `generate` does."""

    def __init__(self, model: Any, prompts: torch.Tensor, cache: Any) -> None:
        self.tokens = torch.empty_like(prompts[:, :1])
        self.positions = torch.full_like(self.tokens, prompts.shape[1] - 1)
        keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )  # its old name
        self.forward = functools.partial(model, use_cache=True, logits_to_keep=1, **{keyword: cache})
        self._take(self.forward(prompts))

    def _take(self, output: Any) -> None:
        self.tokens.copy_(output.logits.argmax(-1))
        self.positions += 1

    def step(self) -> None:
        with sdpa_kernel(_WITHOUT_PLANS):
            self._take(self.forward(self.tokens, position_ids=self.positions))

    def captured(self) -> Callable[[], None]:
        self.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        return graph.replay


def random_models(settings: dict[str, Any]) -> tuple[Any, Any]:
    """Ours and that of `transformers`, with the same weights. They are made on the GPU, so it needs no network."""
    import transformers

    config = transformers.AutoConfig.for_model(**settings, initializer_range=0.5 * settings["hidden_size"] ** -0.5)
    with torch.device("cuda"):
        reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return Decoder(settings, reference.state_dict(), "cuda"), reference.eval().requires_grad_(False)


def _check_logits(name: str, texts: Any, reference: Any) -> None:
    text = texts.text[:, : int(texts.lengths[0]) - 1]
    with sdpa_kernel(_WITHOUT_PLANS):
        check(name, texts.logits, reference(text, logits_to_keep=1).logits[:, -1].float(), _LOGITS_TOLERANCE)


def bytes_per_token(config: Any, keys: float) -> float:
    """Of the weights and the cache. One row of the embedding is read, unless it is the unembedding too."""
    weights = sum(map(math.prod, config.weight_shapes().values()))
    unread = 0 if config.tied else (config.vocabulary - 1) * config.width
    return float(2 * (weights - unread + config.layers * keys * 2 * config.kv_heads * config.head_dim))


def share_of_copy(name: str, model: Any, reference: Any, prompt_tokens: int = PROMPT_TOKENS) -> Result:
    """Decoding at batch 1, beside the time in which `torch.neg` moves as many bytes."""
    name, new_tokens = f"{name}, batch 1, after {prompt_tokens} tokens", ROUNDS * STEPS + 3
    texts = Generation(model, torch.randint(model.config.vocabulary, (1, prompt_tokens)).tolist(), new_tokens)
    (seconds,) = _seconds_per_step(texts.step_and_capture())
    _check_logits(name, texts, reference)
    source, destination = torch.randn(2, 1 << 28, dtype=torch.bfloat16, device="cuda")
    (copying,) = gpu_seconds(lambda: torch.neg(source, out=destination))
    read = bytes_per_token(model.config, prompt_tokens + new_tokens / 2)
    return Result(name, "copy", seconds, copying * read / (2 * source.nbytes), read / 1e12, "TB/s")


def beside_transformers(name: str, model: Any, reference: Any, batch: int) -> Iterator[Result]:
    import transformers

    name, config, new_tokens = f"{name}, batch {batch}", reference.config, ROUNDS * STEPS + 3
    prompts = torch.randint(config.vocab_size, (batch, PROMPT_TOKENS)).cuda()
    texts = Generation(model, prompts.tolist(), new_tokens)
    eager = _Peer(reference, prompts, transformers.DynamicCache(config=config))
    static = _Peer(reference, prompts, transformers.StaticCache(config, max_cache_len=PROMPT_TOKENS + new_tokens))
    ours, *peers = _seconds_per_step(texts.step_and_capture(), eager.step, static.captured())
    _check_logits(name, texts, reference)
    for label, seconds in zip(("transformers", "the same, graphed"), peers, strict=True):
        yield Result(name, label, ours, seconds, batch, "tokens/s")


def whole_model(batches: Sequence[int] = (1, 16)) -> Iterator[Result]:
    models = random_models(QWEN3_0_6B)
    for batch in batches:
        yield from beside_transformers("Qwen3-0.6B", *models, batch)
    yield share_of_copy("Qwen3-0.6B", *models)
    for name, settings in (("Llama-3.2-1B", LLAMA_3_2_1B), ("Llama-3-8B", LLAMA_3_8B)):
        models = random_models(settings)
        for prompt_tokens in (PROMPT_TOKENS, LONG_PROMPT_TOKENS):
            yield share_of_copy(name, *models, prompt_tokens)


def run() -> Iterator[Result]:
    for name, case in CASES.items():
        yield _cache_bandwidth(f"decode, {name}", *case)
    if importlib.util.find_spec("transformers") is None:
        print("The whole model is left out, since `transformers` is not installed.")
    else:
        yield from whole_model()
