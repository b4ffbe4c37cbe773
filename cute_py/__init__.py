"""Tensors, copies, pipelines, tiled MMA and schedulers for kernels, and `kernels`, the library written with them."""

import importlib

from cute_ir.atoms import WgmmaAtom
from cute_layout import ComposedLayout, Layout, Swizzle, ceil_div, idx2crd

from .allocation import make_tensor, register_tensor, shared_tensor
from .coordinates import CoordTensor, identity_tensor
from .fragment import Fragment, apply
from .matrix_copy import load_matrix, store_matrix
from .mma import Piece, TiledMma, gemm
from .operands import contiguous_mode, operand_layout, staged_layout
from .pipelines import TmaPipeline, TmaStorePipeline
from .scheduling import PersistentTiles
from .tensor import Tensor, TensorMut
from .tma import Multicast, tma_load, tma_store

__all__ = [
    "ComposedLayout",
    "CoordTensor",
    "Fragment",
    "Layout",
    "Multicast",
    "PersistentTiles",
    "Piece",
    "Swizzle",
    "Tensor",
    "TensorMut",
    "TiledMma",
    "TmaPipeline",
    "TmaStorePipeline",
    "WgmmaAtom",
    "apply",
    "ceil_div",
    "contiguous_mode",
    "gemm",
    "identity_tensor",
    "idx2crd",
    "load_matrix",
    "make_tensor",
    "operand_layout",
    "register_tensor",
    "shared_tensor",
    "staged_layout",
    "store_matrix",
    "tma_load",
    "tma_store",
]


def __getattr__(name: str) -> object:
    """`cute.kernels` is imported at first use, since it is written with this package."""
    if name == "kernels":
        return importlib.import_module(".kernels", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
