"""Writes small kernels in PTX, and launches them in the simulator or through the driver."""

import contextlib
import ctypes
from dataclasses import dataclass

import numpy as np

import cute_sim
from ctm_py.interop.driver import call, cuda, default_device
from cute_ir import Target
from cute_ir.toolchain.tools import assemble
from cute_sim.tensor_maps import DRIVER_TYPES, SWIZZLES, TensorMapFields

SHARED_BYTES = 32768


def aligned(array):
    storage = np.empty(array.nbytes + 256, np.uint8)
    copy = storage[-storage.ctypes.data % 256 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclass(frozen=True)
class Map:
    """A tensor map over the first `columns` columns of the array at `position` among the arguments.

    `changes` replace fields of its `TensorMapFields`.
    """

    position: int
    box: tuple
    swizzle: int = 0
    columns: int | None = None
    changes: dict | None = None

    def fields(self, array, address):
        view = array[..., : self.columns]
        name = {"int8": "u8", "uint8": "u8", "bfloat16": "bf16"}.get(view.dtype.name)
        name = name or f"{view.dtype.kind.replace('i', 's')}{8 * view.itemsize}"
        plain = TensorMapFields(address, name, view.shape[::-1], view.strides[-2::-1], self.box[::-1], self.swizzle)
        return plain._replace(**self.changes or {})


@dataclass
class Kernel:
    """The body starts with `%a0`, `%a1`, ... holding the addresses of the arguments, `%t` and `%b` the thread's and
    the block's index, `%o0`, `%o1`, ... the address of the thread's word in each array, and `%s` that of shared memory.
    """

    body: str
    args: list
    block: int = 32
    grid: int = 1
    cluster: int = 1
    target: str = "sm_90a"
    module: str = ""

    @property
    def ptx(self):
        parameters, loads = [], []
        for index, argument in enumerate(self.args):
            if isinstance(argument, Map):
                parameters.append(f".param .align 64 .b8 p{index}[128]")
                loads.append(f"mov.u64 %a{index}, p{index}; cvta.param.u64 %a{index}, %a{index};")
            else:
                parameters.append(f".param .u64 p{index}")
                loads.append(f"ld.param.u64 %a{index}, [p{index}]; mad.wide.u32 %o{index}, %g, 4, %a{index};")
        cluster = f".explicitcluster .reqnctapercluster {self.cluster}, 1, 1" if self.cluster > 1 else ""
        return f""".version 8.8
            .target {self.target}
            .address_size 64
            .extern .shared .align 1024 .b8 smem[];
            {self.module}
            .visible .entry k({", ".join(parameters)}) .reqntid {self.block} {cluster} {{
            .reg .pred %p<8>; .reg .b8 %c<4>; .reg .b16 %h<4>; .reg .b32 %r<200>, %t, %b, %g, %s;
            .reg .b64 %d<16>, %a<8>, %o<8>;
            mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mad.lo.u32 %g, %b, {self.block}, %t; mov.u32 %s, smem;
            {" ".join(loads)}
            {self.body}
            ret;
            }}"""

    def cubin(self):
        return assemble(self.ptx, Target.parse(self.target), {}).cubin

    def _arrays(self):
        return [argument if isinstance(argument, Map) else aligned(argument) for argument in self.args]

    def simulate(self, **options):
        """The arrays, as the kernel leaves them."""
        arrays = self._arrays()
        args = [_simulated_map(each, arrays[each.position]) if isinstance(each, Map) else each for each in arrays]
        changed = {each.position for each in arrays if isinstance(each, Map) and each.changes}
        options = {"memory": {f"p{position}": arrays[position] for position in changed}, **options}
        cute_sim.run(self.ptx, "k", grid=self.grid, block=self.block, args=args, shared_bytes=SHARED_BYTES, **options)
        return [each for each in arrays if not isinstance(each, Map)]

    def on_gpu(self):
        arrays = self._arrays()
        with default_device().current(), contextlib.ExitStack() as cleanup:
            module = call("cuModuleLoadData", self.cubin())
            cleanup.callback(cuda().cuModuleUnload, module)
            pointers = {}
            for index, array in enumerate(arrays):
                if not isinstance(array, Map):
                    pointers[index] = int(call("cuMemAlloc", array.nbytes))
                    cleanup.callback(cuda().cuMemFree, pointers[index])
                    call("cuMemcpyHtoD", pointers[index], array.ctypes.data, array.nbytes)
            values = [
                _encode(each.fields(arrays[each.position], pointers[each.position]))
                if isinstance(each, Map)
                else np.array([pointers[index]], np.uint64)
                for index, each in enumerate(arrays)
            ]
            table = np.array([value.ctypes.data for value in values], np.uint64)
            function = call("cuModuleGetFunction", module, b"k")
            call("cuLaunchKernel", function, self.grid, 1, 1, self.block, 1, 1, SHARED_BYTES, 0, table.ctypes.data, 0)
            call("cuCtxSynchronize")
            for index, pointer in pointers.items():
                call("cuMemcpyDtoH", arrays[index].ctypes.data, pointer, arrays[index].nbytes)
        return [arrays[index] for index in pointers]


def _simulated_map(spec, array):
    if spec.changes:
        return spec.fields(array, array.ctypes.data).encode()
    return cute_sim.TensorMap(array[..., : spec.columns], spec.box, spec.swizzle)


def _encode(fields):
    driver = cuda()
    box = [driver.cuuint32_t(extent) for extent in fields.box]
    encoded = call(
        "cuTensorMapEncodeTiled" if fields.corners is None else "cuTensorMapEncodeIm2col",
        driver.CUtensorMapDataType(DRIVER_TYPES.index(fields.type)),
        len(fields.shape),
        fields.address,
        [driver.cuuint64_t(extent) for extent in fields.shape],
        [driver.cuuint64_t(stride) for stride in fields.strides or (16,)],
        *([box] if fields.corners is None else [*map(list, fields.corners), *fields.box]),
        [driver.cuuint32_t(step) for step in fields.element_strides or (1,) * len(fields.shape)],
        driver.CUtensorMapInterleave(0),
        driver.CUtensorMapSwizzle(SWIZZLES.index(fields.swizzle)),
        driver.CUtensorMapL2promotion(0),
        driver.CUtensorMapFloatOOBfill(fields.nan_fill),
    )
    return aligned(np.frombuffer(ctypes.string_at(encoded.getPtr(), 128), np.uint8))


def registers(start, count):
    return "{" + ", ".join(f"%r{start + index}" for index in range(count)) + "}"


def wait(barrier, parity=0, modifiers=""):
    """It traps in the end, so that no mistake hangs a GPU."""
    attempt = f"mbarrier.try_wait.parity{modifiers}.shared::cta.b64 done, [{barrier}], {parity};"
    give_up = "add.u32 tries, tries, 1; setp.gt.u32 late, tries, 2000; @late trap;"
    return (
        f"{{ .reg .pred done, late; .reg .b32 tries; mov.b32 tries, 0; again: {give_up} {attempt} @!done bra again; }}"
    )


def load_rows(argument, start, count, block):
    """Fills registers from an array of `count` × `block` words."""
    return "".join(f"ld.global.b32 %r{start + row}, [%o{argument}+{4 * block * row}];" for row in range(count))


def store_rows(argument, start, count, block, first_row=0):
    return "".join(
        f"st.global.b32 [%o{argument}+{4 * block * (first_row + row)}], %r{start + row};" for row in range(count)
    )


def copy_words(argument, size, block, to_shared):
    """Moves the first `size` bytes of shared memory from or to an array, between fences and barriers."""
    shared, array = "shared.b32 {}[%r198+{}]{};", "global.b32 {}[%o" + str(argument) + "+{}]{};"
    source, target = (array, shared) if to_shared else (shared, array)
    moves = "".join(
        "ld." + source.format("%r199, ", offset, "") + "st." + target.format("", offset, ", %r199")
        for offset in range(0, size, 4 * block)
    )
    return f"bar.sync 0; mad.lo.u32 %r198, %t, 4, %s; {moves} fence.proxy.async; bar.sync 0;"
