"""The names that rewritten functions call."""

from . import builtins as builtins
from .branches import all_of, any_of, branch, choose, negation, truth
from .calls import callee
from .comparisons import compare, compare_chain, static_subject
from .foreign import checked_callee, consumed, imported
from .formatting import formatted, joined
from .frames import Finally, Frame, Managed, Try
from .generators import generator_function
from .iteration import delegated, for_loop, generator_expression
from .loops import WhileLoop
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
    "checked_callee",
    "choose",
    "compare",
    "compare_chain",
    "consumed",
    "delegated",
    "for_loop",
    "formatted",
    "generator_expression",
    "generator_function",
    "imported",
    "joined",
    "negation",
    "operate",
    "receiver",
    "static_subject",
    "truth",
]
