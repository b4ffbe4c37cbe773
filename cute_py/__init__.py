"""Tensors, copies, pipelines, tiled MMA and schedulers for kernels, and `kernels`, the library written with them."""

from cute_layout import ComposedLayout, Layout, Swizzle, ceil_div

from .allocation import make_tensor, register_tensor, shared_tensor
from .coordinates import CoordTensor, identity_tensor
from .fragment import Fragment, apply
from .tensor import Tensor, TensorMut

__all__ = [
    "ComposedLayout",
    "CoordTensor",
    "Fragment",
    "Layout",
    "Swizzle",
    "Tensor",
    "TensorMut",
    "apply",
    "ceil_div",
    "identity_tensor",
    "make_tensor",
    "register_tensor",
    "shared_tensor",
]
