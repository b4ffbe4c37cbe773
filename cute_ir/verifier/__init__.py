"""Checks a whole module before a backend sees it. It refuses only what it can show is wrong."""

from __future__ import annotations

from ..core import Module
from .definitions import check_definitions
from .pipelines import check_pipeline_bytes
from .resources import check_limits, check_target, check_writes
from .tmem import check_tmem

_RULES = (check_definitions, check_target, check_limits, check_writes, check_pipeline_bytes, check_tmem)


def verify(module: Module) -> None:
    for rule in _RULES:
        rule(module)
