"""Ways for a kernel to reach a constant. In each, `expression` is 2 after `setup`, and 3 after `change`."""

import linecache
import sys
import textwrap
import types
from typing import NamedTuple


class Way(NamedTuple):
    setup: str
    expression: str
    change: str


def ways(table):
    """From paragraphs of a name, the setup's lines, `=> expression` and the change's lines."""
    found = {}
    for paragraph in textwrap.dedent(table).strip().split("\n\n"):
        name, _, rest = paragraph.partition("\n")
        setup, _, rest = rest.partition("=> ")
        found[name] = Way(setup, *rest.split("\n", 1))
    return found


COMPARED = ways("""
    global
    S = 2
    => S
    S = 3

    int to float
    S = 1
    => 2 if type(S) is int else 3
    S = 1.0

    int to bool
    S = 1
    => 3 if S is True else 2
    S = True

    sign of zero
    S = 0.0
    => 2.5 - math.copysign(0.5, S)
    S = -0.0

    sign of NaN
    S = math.nan
    => 2.5 - math.copysign(0.5, S)
    S = -math.nan

    string
    S = "ab"
    => len(S)
    S = "abc"

    hidden builtin
    => len("ab")
    len = lambda text: 3

    list in a tuple
    S = (0, [2])
    => S[1][0]
    S[1][0] = 3

    list's length
    S = [0, 0]
    => len(S)
    S.append(0)

    dict entry
    S = {"a": {"b": 2}}
    => S["a"]["b"]
    S["a"]["b"] = 3

    dict order
    S = {2: 0, 3: 0}
    => next(iter(S))
    S[2] = S.pop(2)

    OrderedDict order
    S = collections.OrderedDict({2: 0, 3: 0})
    => next(iter(S))
    S.move_to_end(2)

    defaultdict's factory
    S = collections.defaultdict(lambda: 2)
    => S.default_factory()
    S.default_factory = lambda: 3

    set
    S = {1, 2}
    => max(S)
    S.add(3)

    deque
    S = collections.deque([2, 3])
    => S[0]
    S.rotate()

    UserDict
    S = collections.UserDict(a=2)
    => S["a"]
    S["a"] = 3

    attribute of a dict's subclass
    class D(dict): pass
    S = D(); S.a = 2
    => S.a
    S.a = 3

    attribute of an int's subclass
    class I(int): pass
    S = I(1); S.a = 2
    => S.a
    S.a = 3

    aliasing
    A = [0]; B = A
    => 2 if A is B else 3
    B = [0]

    SimpleNamespace
    S = types.SimpleNamespace(a=2)
    => S.a
    S.a = 3

    argparse.Namespace
    S = argparse.Namespace(a=2)
    => S.a
    S.a = 3

    one field of a namespace that holds a path
    S = argparse.Namespace(a=2, out=FOLDER)
    => S.a
    S.a = 3

    one field of an object that can save itself
    class C:
        def save(self): open("a", "w")
    S = C(); S.inner = C(); S.inner.a = 2
    => S.inner.a
    S.inner = C(); S.inner.a = 3

    field hidden by a new property
    class C: pass
    S = C(); S.a = 2
    => S.a
    C.a = property(lambda self: 3)

    field behind a property
    class C: a = property(lambda self: G)
    S, G = C(), 2; vars(S)["a"] = 2
    => S.a
    G = 3

    replaced fields
    S = argparse.Namespace(a=2)
    => S.a
    S.__dict__ = {"a": 3}

    global beside messages and annotations
    import logging, sys, warnings; log, G, Number = logging.getLogger("program"), 2, int | float
    def get():
        def inner(a: typing.Optional[int]) -> typing.Sequence[Number]: return a
        log.debug("tracing")
        if G < sys.float_info.epsilon: warnings.warn("small")
        return inner(G)
    => get()
    G = 3

    class's name
    class ab: pass
    => len(ab.__name__)
    ab.__name__ = "abc"

    registered subclass
    class A(abc.ABC): pass
    class B: pass
    => 2 + issubclass(B, A)
    A.register(B)

    new attribute
    S = argparse.Namespace()
    => getattr(S, "a", 2)
    S.a = 3

    dataclass
    @dataclasses.dataclass
    class C:
        a: int = 2
        b: list = dataclasses.field(default_factory=list)
    S = C()
    => dataclasses.replace(S).a
    S.a = 3

    frozen dataclass forced
    @dataclasses.dataclass(frozen=True, slots=True)
    class C:
        a: int
    S = C(2)
    => S.a
    object.__setattr__(S, "a", 3)

    global behind a frozen dataclass
    @dataclasses.dataclass(frozen=True)
    class C:
        def __call__(self): return G
    S, G = C(), 2
    => S()
    G = 3

    namedtuple's method
    class C(typing.NamedTuple):
        a: int
        def get(self): return self.a + G
    S, G = C(1), 1
    => S.get()
    G = 2

    enum member
    E = enum.IntEnum("E", {"A": 2, "B": 3}); S = E.A
    => int(S)
    S = E.B

    enum's method
    class E(enum.Enum):
        A = 1
        def get(self): return G
    G = 2
    => E.A.get()
    G = 3

    enum member's attribute
    E = enum.Enum("E", "A"); E.A.scale = 2
    => E.A.scale
    E.A.scale = 3

    Fraction
    S = fractions.Fraction(4, 2)
    => int(S)
    S += 1

    class attribute
    class C: a = 2
    => C.a
    C.a = 3

    class attributes swapped
    class C: a, b = 2, 3
    => C.a
    del C.a, C.b; C.b, C.a = 2, 3

    special class attribute
    class C:
        def __len__(self): return 2
    S = C()
    => len(S)
    C.__len__ = lambda self: 3

    base class
    class B(abc.ABC): a = 2
    class C(B): pass
    => C().a
    B.a = 3

    other bases
    class A: a = 2
    class B: a = 3
    class C(A): pass
    => C.a
    C.__bases__ = (B,)

    other class
    class A: a = 2
    class B: a = 3
    S = A()
    => S.a
    S.__class__ = B

    metaclass
    class M(type): a = 2
    class C(metaclass=M): pass
    => C.a
    M.a = 3

    super
    class B:
        def get(self): return G
    class C(B):
        def get(self): return super().get()
    G = 2
    => C().get()
    G = 3

    property
    class C:
        a = property(lambda self: G)
    S, G = C(), 2
    => S.a
    G = 3

    property's setter
    class C:
        a = property(None, lambda self, x: setattr(self, "b", x * G))
    def get():
        c = C(); c.a = 1
        return c.b
    G = 2
    => get()
    G = 3

    cached_property
    class C:
        @functools.cached_property
        def a(self): return G
    G = 2
    => C().a
    G = 3

    static and class methods
    class C:
        one = staticmethod(lambda: G)
        two = classmethod(lambda cls: cls.one())
    G = 2
    => C.two()
    G = 3

    descriptor
    class D:
        def __get__(self, *_): return self.a
    class C: d = D()
    vars(C)["d"].a = 2
    => C().d
    vars(C)["d"].a = 3

    slots
    class C: __slots__ = ("a", "unset")
    S = C(); S.a = 2
    => S.a
    S.a = 3

    __getattr__
    class C:
        def __getattr__(self, name): return TABLE[name]
    S, TABLE = C(), {"a": 2}
    => S.a
    TABLE["a"] = 3

    bound method
    class C:
        def get(self): return self.a
    S = C(); S.a = 2; get = S.get
    => get()
    S.a = 3

    bound method of a dict
    S = {"a": 2}; get = S.get
    => get("a")
    S["a"] = 3

    code
    def get(): return 2
    => get()
    get.__code__ = (lambda: 3).__code__

    defaults
    def get(a=2): return a
    => get()
    get.__defaults__ = (3,)

    keyword defaults
    def get(*, a=2): return a
    => get()
    get.__kwdefaults__["a"] = 3

    function attribute
    def get(): return getattr(get, "a", 2)
    => get()
    get.a = 3

    closure
    get = (lambda a: lambda: a)(2)
    => get()
    get.__closure__[0].cell_contents = 3

    global of a comprehension
    G = 1
    => sum([G + i for i in (0, 0)])
    G = 1.5

    decorated function
    @contextlib.contextmanager
    def scope(): yield G
    def get():
        with scope() as a: return a
    G = 2
    => get()
    G = 3

    partial
    get = functools.partial(lambda a: a, a=2)
    => get()
    get.keywords["a"] = 3

    user module
    config = types.ModuleType("config"); config.inner = types.ModuleType("inner"); config.inner.SCALE = 2
    => config.inner.SCALE
    config.inner.SCALE = 3

    captured module
    config = types.ModuleType("config"); config.SCALE = 2
    get = (lambda module: lambda: module.SCALE)(config)
    => get()
    config.SCALE = 3

    module named like ours
    scope = {"__name__": "cute_py.mine", "G": 2}; exec("def get(): return G", scope); get = scope["get"]
    => get()
    scope["G"] = 3

    code run in one of our modules
    import cute_py.kernels.pointwise.activations as ours
    patch(ours, "mine", 2); get = eval("lambda: mine", vars(ours))
    => get()
    patch(ours, "mine", 3)

    function that claims to be math's
    get = functools.wraps(math.sqrt)(lambda: G); G = 2
    => get()
    G = 3

    patched math
    patch(math, "tau", 2)
    => math.tau
    patch(math, "tau", 3)

    patched library
    patch(cute, "mine", 2)
    => cute.mine
    patch(cute, "mine", 3)

    patched library class
    patch(cute.Layout, "mine", 2)
    => cute.Layout.mine
    patch(cute.Layout, "mine", 3)

    method added to a library class
    patch(cute.Layout, "mine", lambda self: G); G = 2
    => cute.Layout(4).mine()
    G = 3

    layout
    S = cute.Layout(4, 2)
    => S(1)
    S = cute.Layout(4, 3)

    array
    S = np.array([1, 1])
    => int(np.sum(np.abs(S)))
    S[1] = 2

    array's shape
    S = np.zeros((2, 3))
    => len(S)
    S.resize((3, 2))

    NumPy scalar
    S = np.float32(2)
    => S
    S = np.float32(3)
""")

TRACED_AGAIN = ways("""
    module passed to a helper
    config = types.ModuleType("config"); config.SCALE = 2
    => (lambda module: module.SCALE)(config)
    config.SCALE = 3

    module in an object
    S = types.SimpleNamespace(config=types.ModuleType("config")); S.config.SCALE = 2
    => (lambda holder: holder.config.SCALE)(S)
    S.config.SCALE = 3

    getattr of a module
    config = types.ModuleType("config"); config.SCALE = 2
    => getattr(config, "scale".upper())
    config.SCALE = 3

    module's __getattr__
    config = types.ModuleType("config"); config.__getattr__ = lambda name: G; G = 2
    => config.SCALE
    G = 3

    globals()
    G = 2
    => globals()["G"]
    G = 3

    __globals__
    G = 2
    def other(): pass
    => other.__globals__["G"]
    G = 3

    eval
    G = 2
    => eval("G")
    G = 3

    import
    patch(math, "mine", 2)
    def get():
        from math import mine
        return mine
    => get()
    patch(math, "mine", 3)

    environment
    patch(os, "environ", type(os.environ)({b"A": b"2"}, *[os.fsencode, os.fsdecode] * 2))
    => int(os.getenv("A"))
    os.environ._data[b"A"] = b"3"

    open
    FILE = str(FOLDER / "a"); (FOLDER / "a").write_text("2")
    def get():
        with open(FILE) as file: return int(file.read())
    => get()
    (FOLDER / "a").write_text("3")

    path
    FILE = FOLDER / "b"; FILE.write_text("2")
    => int(FILE.read_text())
    FILE.write_text("3")

    numpy.load
    FILE = str(FOLDER / "c.npy"); np.save(FILE, [2])
    => np.load(FILE)[0]
    np.save(FILE, [3])

    random generator
    STATE = np.random.default_rng(0); FIRST = STATE.bit_generator.state["state"]["state"]
    => 2 + (STATE.bit_generator.state["state"]["state"] != FIRST)
    STATE.random()

    array of objects
    S = np.array([[2], None], object)
    => S[0][0]
    S[0][0] = 3

    state written in C
    S = io.StringIO("ab")
    => len(S.getvalue())
    S.write("abc")

    context variable
    S = contextvars.ContextVar("S", default=2)
    => S.get()
    S.set(3)

    thread-local
    S = threading.local(); S.a = 2
    => S.a
    S.a = 3

    weak reference
    class C: a = 2
    S = weakref.ref(C)
    => S().a
    C.a = 3

    functools.cache
    get = functools.cache(lambda: G); G = 2
    => get()
    G = 3; get.cache_clear()

    logger's level
    import logging; log = logging.Logger("program", 2)
    => log.getEffectiveLevel()
    log.setLevel(3)

    the kernel's own attribute
    fill.a = 2
    => fill.a
    fill.a = 3

    subclasses
    class B: pass
    class C(B): pass
    => len(B.__subclasses__()) + 1
    class D(B): pass
""")

WITH_TORCH = ways("""
    tensor
    import torch; S = torch.tensor([2.0])
    => S.item()
    S += 1

    nn.Module
    import torch; S = torch.nn.Sequential(torch.nn.Dropout(0.2))
    => round(S[0].p * 10)
    S[0].p = 0.3
""")

_IMPORTS = """
import abc, argparse, collections, contextlib, contextvars, dataclasses, enum, fractions, functools, io, math, os
import threading, types, typing, weakref
import numpy as np, ctm_py as ctm, cute_py as cute
"""
_KERNEL = """
@ctm.kernel(block=1)
def fill(out: cute.TensorMut):
    out[0] = value()
"""


def program(way, folder, patch):
    """A module with the way set up, in which `fill` stores the constant. Its kernel is on the same line in each."""
    file = folder / "program.py"
    file.write_text(f"{_IMPORTS}{_KERNEL}\ndef value(): return {way.expression}\n{way.setup}")
    linecache.cache.pop(str(file), None)
    module = sys.modules["program"] = types.ModuleType("program")
    vars(module).update(FOLDER=folder, patch=patch)
    exec(compile(file.read_text(), str(file), "exec"), vars(module))
    return module
