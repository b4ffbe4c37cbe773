"""Modules that have moved keep their released import paths, and their names in tuning records."""

import importlib

import ctm_py as ctm
import cute_py as cute
from ctm_py.runtime.cache.tuning_key import _text
from cute_ir import moved


def test_each_released_path_leads_to_the_names_of_its_module():
    for old, new in moved._NEW_NAMES.items():
        before, now = map(importlib.import_module, (old, new))
        own = [name for name, value in vars(now).items() if getattr(value, "__module__", None) == new]
        assert before is now or any(getattr(before, name, None) is getattr(now, name) for name in own), old


def test_tuning_records_know_the_library_by_its_released_names():
    things = ctm.Float32, ctm.warp, ctm.math.exp, cute.Tensor, cute.Piece, cute.kernels.GemmConfig, cute.kernels.gelu
    assert [*map(_text, things)] == [
        "cute_ir.dtypes.Float32",
        "ctm_py.warp.",
        "ctm_py.mapping.exp",
        "cute_py.tensor.Tensor",
        "cute_py.mma.Piece",
        "cute_py.kernels.gemm_problem.GemmConfig",
        "cute_py.kernels.activations.gelu",
    ]
