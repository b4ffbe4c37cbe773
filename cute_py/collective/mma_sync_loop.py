"""The mainloop of sm_120a and of sm_80 to sm_89: operands go by ldmatrix from a stage to mma.sync.

A k-block is what one instruction spans of K. Each is on its way to registers while the one before it is multiplied,
across stages too.
"""

from __future__ import annotations

import ctm_py as ctm

from ..copies.matrices import load_matrix
from ..copies.threads import copy
from ..mma.choice import mma_sync_for
from ..mma.packed import RUN
from ..mma.tiled import gemm
from ..pipeline.rings import Stage
from ..tensor.tensor import TensorMut
from .accumulator import Accumulator
from .mma_loop import RegisterLoop
from .product import Index, Operand, Product


@ctm.traced
class MmaSyncLoop(RegisterLoop):
    def __init__(self, product: Product) -> None:
        super().__init__(product)
        a, b = product.pairs[0]
        is_plain = product.by_tma and a.multiplied.bits == 16 and not (product.promote or product.transformed)
        shape, products = product.mma_shape, len(product.bs)
        self.mma = mma_sync_for(a.multiplied, b.multiplied, shape, products, product.scaling, may_be_four=is_plain)
        self.depth = self.mma.atom.shape_mnk[2]
        unit = self.depth * a.multiplied.bits // a.stored.bits if product.scaling else self.depth
        self.k_blocks, rest = divmod(a.shape[1], unit)
        if rest:
            raise ctm.KernelError(f"a tile's K must be a multiple of {unit}, not {a.shape[1]}")

    def _transform(self, operand: Operand, stage: Stage, work: object, k_tile: Index, k_block: int) -> list[TensorMut]:
        """The k-blocks from this one on that are transformed together. A word of packed values spans two."""
        count = max(RUN // self.depth, 1) if operand.packing else 1
        subtile_of = self.mma.b_subtile if operand.mode else self.mma.a_subtile
        subtile = subtile_of((operand.shape[0], count * self.depth), (0, k_block // count))
        operand.transform_into(subtile, stage, work, k_tile)
        return [self.mma.step_along_k(subtile.registers, step) for step in ctm.static_range(count)]

    def _load(self, operand: Operand, stage: Stage, k_block: int) -> TensorMut:
        shape = operand.shape[0], self.depth
        tile = stage[operand.name].recast(operand.multiplied) if self.product.scaling else stage[operand.name]
        if bits := self.product.padded_bits.get(operand.name):
            subtile = (self.mma.b_subtile if operand.mode else self.mma.a_subtile)(shape, (0, k_block))
            values = load_matrix(subtile.of(tile), subtile.holders, subtile.thread, padded_bits=bits)
            subtile.registers.store(values.reshape(subtile.registers.shape))
            return subtile.registers
        return (self.mma.load_b if operand.mode else self.mma.load_a)(tile.local_tile(shape, (0, k_block)))

    def _multiply_block(self, accs: list[TensorMut], registers: list[TensorMut]) -> None:
        """`registers` has A, each B, and then any scales."""
        a, factors = registers[0], registers[1 + len(accs) :]
        for index, (acc, b) in enumerate(zip(accs, registers[1:], strict=False)):
            scales = factors and [factors[0], factors[1 + index]]
            if self.product.promote:
                partial = self.mma.accumulator(self.product.mma_shape, "partial")
                gemm(self.mma, partial, a, b, accumulate=False, scales=scales)
                acc.store(acc.load() + partial.load())
            else:
                gemm(self.mma, acc, a, b, scales=scales)

    def _take_stage(
        self, accs: list[TensorMut], pending: list[TensorMut], work: object, k_tile: Index
    ) -> list[TensorMut]:
        """Multiplies the pending k-block and all of the stage's but the last, which it returns."""
        mma, stage = self.mma, self.loads.wait()
        if self.padding and k_tile == self.padding.k_tile:
            self.padding.clear(stage, mma.threads)
            mma.sync()
        scaled = self.product.operands if self.product.scaling else ()
        scales = [(mma.load_b_scales if o.mode else mma.load_a_scales)(stage[f"{o.name}_scales"]) for o in scaled]
        transformed: dict[str, list[TensorMut]] = {operand.name: [] for operand in self.product.transformed}
        for k_block in ctm.static_range(self.k_blocks):
            for operand in self.product.transformed:
                if k_block == len(transformed[operand.name]):
                    transformed[operand.name] += self._transform(operand, stage, work, k_tile, k_block)
            loaded = [
                transformed[operand.name][k_block] if operand.transform else self._load(operand, stage, k_block)
                for operand in self.product.operands
            ]
            if pending:
                self._multiply_block(accs, pending)
            pending = [*loaded, *(mma.step_along_k(factors, k_block) for factors in scales)]
        self.loads.release()
        return pending

    def multiply(self, work: object, k_tiles: Index, first: Index) -> Accumulator:
        accs = [self.mma.accumulator(self.product.mma_shape, "acc", initial=0) for _ in self.product.bs]
        pending = self._take_stage(accs, [], work, first)
        for done in ctm.runtime_range(k_tiles - 1, unroll=1):
            for latest, registers in zip(self._take_stage(accs, pending, work, first + done + 1), pending, strict=True):
                copy(latest, registers)
        self._multiply_block(accs, pending)
        return Accumulator(self.mma, accs)
