"""The names that rewritten functions call."""

from . import builtins as builtins
from .branches import all_of, any_of, branch, choose, negation, truth
from .calls import callee
from .comparisons import compare, compare_chain, static_subject
from .frames import Finally, Frame, Managed, Try
from .loops import WhileLoop, for_loop
from .methods import operate, receiver
from .reporting import assertion
from .trace import PathEnded

__all__ = [
    "Finally",
    "Frame",
    "Managed",
    "PathEnded",
    "Try",
    "WhileLoop",
    "all_of",
    "any_of",
    "assertion",
    "branch",
    "builtins",
    "callee",
    "choose",
    "compare",
    "compare_chain",
    "for_loop",
    "negation",
    "operate",
    "receiver",
    "static_subject",
    "truth",
]
