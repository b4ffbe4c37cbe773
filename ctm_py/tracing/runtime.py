"""The names that rewritten functions call."""

from . import builtins as builtins
from .branches import all_of, any_of, assertion, branch, choose, compare_chain, negation, truth
from .calls import callee
from .frames import Finally, Frame, Managed
from .loops import WhileLoop, for_loop
from .trace import PathEnded

__all__ = [
    "Finally",
    "Frame",
    "Managed",
    "PathEnded",
    "WhileLoop",
    "all_of",
    "any_of",
    "assertion",
    "branch",
    "builtins",
    "callee",
    "choose",
    "compare_chain",
    "for_loop",
    "negation",
    "truth",
]
