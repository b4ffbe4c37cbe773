"""The library kernels as jobs. A recipe's keyword parameters are its -D options."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import ctm_py as ctm

from .. import kernels
from ..kernels.blockscaled.call import choose_blockscaled_gemm
from ..kernels.blockscaled.tensor import BLOCK_FORMATS, chunk_counts
from ..kernels.matmul.choice import choose_gemm
from ..kernels.matmul.config import GemmShape
from .attention import attention
from .decode_recipes import decode_attention
from .jobs import Job, RandomInput, UsageError, aligned_zeros
from .row_recipes import ROW_RECIPES

_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_LARGE = 1 << 16


def _one_of(name: str, value: Any, choices: Any) -> None:
    if value not in choices:
        raise UsageError(f"-D {name} is one of {', '.join(map(str, choices))}, not {value!r}.")


def elementwise(target: ctm.Target, *, op: str = "add", dtype: str = "f32", n: int = 100_003) -> Job:
    """out = a op b"""
    _one_of("op", op, _OPERATORS)
    random = RandomInput()
    a, b = random(n, dtype), random(n, dtype)
    call = functools.partial(kernels.elementwise, _OPERATORS[op], a, b)
    return Job("elementwise", call, lambda: _OPERATORS[op](a, b), roundings=0)


def _configured(config: kernels.GemmConfig, tile: Any, cluster: Any, stages: int) -> kernels.GemmConfig:
    if len(tile) not in (0, 3) or len(cluster) not in (0, 2):
        raise UsageError("-D tile has three extents, as 128x256x64, and -D cluster two, as 2x1.")
    given = {"tile": tile, "cluster": cluster, "stages": stages}
    return dataclasses.replace(config, **{key: value for key, value in given.items() if value})


def gemm(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    m: int = 392,
    n: int = 520,
    k: int = 336,
    a_major: str = "k",
    b_major: str = "k",
    tile: tuple[int, ...] = (),
    cluster: tuple[int, ...] = (),
    stages: int = 0,
) -> Job:
    """c = a @ b; tile (as 128x256x64), cluster and stages default to those for large matrices"""
    _one_of("a_major", a_major, ("k", "m"))
    _one_of("b_major", b_major, ("k", "n"))
    random, bits = RandomInput(), ctm.as_dtype(dtype).bits
    a = random((m, k), dtype) if a_major == "k" else random((k, m), dtype).T
    b = random((k, n), dtype) if b_major == "n" else random((n, k), dtype).T
    large = GemmShape(1, _LARGE, _LARGE, _LARGE, bits, multiprocessors=132, promote=bits == 8, may_split=False)
    config = _configured(choose_gemm(target, large).config, tile, cluster, stages)
    return Job(
        "gemm",
        functools.partial(kernels.gemm, a, b, config=config),
        lambda: a.astype(np.float64) @ b.astype(np.float64),
    )


def _random_block_scaled(random: RandomInput, shape: tuple[int, int], name: str) -> tuple[kernels.BlockScaled, Any]:
    """The matrix, and its values in f64."""
    form, (rows, depth) = BLOCK_FORMATS[name], shape
    (down, across), block = chunk_counts(shape, form), form.scaling.block
    values = (2 * random(shape, "f32")).astype(form.element.numpy)
    codes = values.view(np.uint8)
    data = aligned_zeros((rows, depth // form.per_byte), np.uint8)
    data[...] = codes if form.per_byte == 1 else codes[:, ::2] | codes[:, 1::2] << 4
    chunks = aligned_zeros((down, across, 32, 4, 4), form.scaling.dtype.numpy)
    chunks[...] = np.exp2(random(chunks.shape, "f32") / 2).astype(chunks.dtype)
    scales = chunks.astype(np.float64).transpose(0, 3, 2, 1, 4).reshape(down * 128, across * 4)[:rows, : depth // block]
    return kernels.BlockScaled(data, chunks, name), values.astype(np.float64) * np.repeat(scales, block, axis=1)


def blockscaled_gemm(
    target: ctm.Target,
    *,
    format: str = "mxfp8",
    m: int = 392,
    n: int = 520,
    k: int = 352,
    tile: tuple[int, ...] = (),
    cluster: tuple[int, ...] = (),
    stages: int = 0,
) -> Job:
    """c = a @ b.T in mxfp8, mxfp8_e5m2, mxfp4 or nvfp4; a tile's K counts bytes"""
    _one_of("format", format, BLOCK_FORMATS)
    config = _configured(choose_blockscaled_gemm(target, _LARGE, _LARGE), tile, cluster, stages)
    random = RandomInput()
    (a, exact_a), (b, exact_b) = (_random_block_scaled(random, (rows, k), format) for rows in (m, n))
    call = functools.partial(kernels.blockscaled_gemm, a, b, config=config)
    return Job("blockscaled_gemm", call, lambda: exact_a @ exact_b.T)


def gemv(target: ctm.Target, *, format: str = "nvfp4", x: str = "bf16", n: int = 392, k: int = 2336) -> Job:
    """y = a @ x for a block-scaled a; x is a float type, or a format with scales like a's"""
    _one_of("format", format, BLOCK_FORMATS)
    _one_of("x", x, ("f16", "bf16", "f32", *BLOCK_FORMATS))
    random = RandomInput()
    a, exact_a = _random_block_scaled(random, (n, k), format)
    vector, exact = _random_block_scaled(random, (1, k), x) if x in BLOCK_FORMATS else (random(k, x),) * 2
    return Job(
        "gemv",
        functools.partial(kernels.gemv, a, vector),
        lambda: exact_a @ exact.astype(np.float64).ravel(),
        roundings=8 if x == "f32" else 2,
    )


_RECIPES: tuple[Callable[..., Job], ...] = (
    elementwise,
    gemm,
    blockscaled_gemm,
    gemv,
    attention,
    decode_attention,
    *ROW_RECIPES,
)
LIBRARY = {recipe.__name__: recipe for recipe in _RECIPES}


def _options(recipe: Callable[..., Job]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in list(inspect.signature(recipe).parameters.items())[1:]}


def describe_library() -> str:
    def describe(name: str, recipe: Callable[..., Job]) -> str:
        options = " ".join(
            f"{option}={default or '...'}" if default is not False else f"{option}=false"
            for option, default in _options(recipe).items()
        )
        return f"{name}: {recipe.__doc__}\n    -D {options}"

    return "\n".join(describe(*entry) for entry in LIBRARY.items())


def library_job(name: str, target: ctm.Target, defines: dict[str, Any]) -> Job:
    if name not in LIBRARY:
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, LIBRARY, 1))
        raise UsageError(f"unknown kernel {name!r}.{guess} Choose from {', '.join(LIBRARY)}, or give file.py:name.")
    options = _options(LIBRARY[name])
    given = {option if option in options else option.lower(): value for option, value in defines.items()}
    for option, value in given.items():
        if option not in options:
            raise UsageError(f"{name} has no option {option!r}. It has {', '.join(options)}.")
        wanted = type(options[option])
        numbers = value if isinstance(value, tuple) else [value] if wanted is int else []
        if not isinstance(value, (int, float) if wanted is float else wanted) or not all(
            type(n) is int and n >= 0 for n in numbers
        ):
            kind = {int: "a whole number", tuple: "a shape such as 2x1", bool: "true or false", float: "a number"}.get(
                wanted, "a name"
            )
            raise UsageError(f"-D {option} takes {kind}, not {value!r}.")
    return LIBRARY[name](target, **given)
