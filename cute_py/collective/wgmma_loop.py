"""Hopper's mainloop: each consumer warpgroup issues wgmmas on a stage, and leaves one k-tile's in flight."""

from __future__ import annotations

import math
from typing import cast

import ctm_py as ctm
import cute_layout as cl

from ..mma.choice import WGMMA_COLUMN_STEP, wgmma_for
from ..mma.operands import vector_size
from ..mma.tiled import gemm
from ..pipeline.rings import Stage, TmaPipeline
from ..tensor.tensor import Tensor, TensorMut
from .accumulator import Accumulator
from .mma_loop import RegisterLoop
from .product import Index, Operand, Product


@ctm.traced
class WgmmaLoop(RegisterLoop):
    def __init__(self, product: Product) -> None:
        super().__init__(product)
        left, right = product.pairs[0]
        if product.scaling:
            raise ctm.KernelError("wgmma takes no block scales", remedy="Build this for sm_100a or sm_120a.")
        self.mma = wgmma_for(left.multiplied, right.multiplied, product.mma_shape, a_in_registers=bool(left.transform))

    def allocate(self, stages: int | None) -> None:
        super().allocate(stages)
        if self.loads.info.stages < 2:
            raise ctm.KernelError(
                "a wgmma mainloop needs 2 stages or more, since it holds one while it waits for the next",
                remedy="Ask for more, or take a smaller tile.",
            )
        for operand in self.product.operands:
            if (rows := self._loaded_rows(operand)) is not None:
                cast(TmaPipeline, self.loads).shorten(operand.name, rows)

    def _loaded_rows(self, operand: Operand) -> Index | None:
        """The operand's span, rounded up so that each CTA that shares its tile loads whole groups of rows."""
        span, sharers = self.product.spans[operand.mode], self.product.cluster[1 - operand.mode]
        unit = math.gcd(WGMMA_COLUMN_STEP * sharers, operand.shape[0])
        return None if span is None else ctm.on_host(cl.ceil_div(span, unit) * unit)

    def prepare_consumers(self) -> None:
        """A wgmma reads all the rows of its A, so those that are never loaded become zeros."""
        lefts = dict.fromkeys(left for left, _ in self.product.pairs)
        cleared = [(left, rows) for left in lefts if (rows := self._loaded_rows(left)) is not None]
        for left, loaded in cleared:
            (held, depth), vector = left.shape, vector_size(left.stored)
            per_row = depth // vector
            for place in ctm.runtime_range(
                loaded * per_row + ctm.thread.index(), held * per_row, self.mma.threads, unroll=1
            ):
                for stage in ctm.static_range(self.loads.info.stages):
                    Stage(self.loads.rings, stage)[left.name].local_tile((1, vector), divmod(place, per_row)).store(0)
        if cleared:
            ctm.fence.async_shared()
            self.mma.sync()

    def _a_operands(self, stage: Stage, work: object, k_tile: Index) -> dict[str, Tensor]:
        """As wgmma takes them: in registers once transformed, and otherwise in the stage."""

        def prepared(operand: Operand) -> Tensor:
            if not operand.transform:
                return stage[operand.name]
            subtile = self.mma.a_subtile(operand.shape)
            operand.transform_into(subtile, stage, work, k_tile)
            return subtile.registers

        return {left.name: prepared(left) for left in dict.fromkeys(left for left, _ in self.product.pairs)}

    def _issue(self, accs: list[TensorMut], work: object, k_tile: Index, accumulate: bool | ctm.Scalar) -> None:
        stage = self.loads.wait()
        lefts = self._a_operands(stage, work, k_tile)
        if (span := self.product.mma_span) is not None:
            for acc, (left, right) in zip(accs, self.product.pairs, strict=True):
                self.mma.multiply(acc, lefts[left.name], stage[right.name], accumulate, columns=span)
            return
        ctm.warpgroup.mma_fence()
        for acc, (left, right) in zip(accs, self.product.pairs, strict=True):
            a = lefts[left.name] if left.transform else self.mma.partition_a(lefts[left.name])
            gemm(self.mma, acc, a, self.mma.partition_b(stage[right.name]), accumulate)
        ctm.warpgroup.mma_commit()

    def _retire(self) -> None:
        self.mma.wait()
        self.loads.release()

    def _accumulators(self, initial: float | None = None) -> list[TensorMut]:
        return [self.mma.accumulator(self.product.mma_shape, "acc", initial=initial) for _ in self.product.bs]

    def multiply(self, work: object, k_tiles: Index, first: Index) -> Accumulator:
        promote, span = self.product.promote, self.product.mma_span
        initial = None if span is None else 0  # of what lies beyond the span
        accs = self._accumulators(0 if promote else initial)
        if promote or self.product.transformed:  # the registers of a k-tile are needed again for the next
            partial = self._accumulators(initial) if promote else accs
            for k_tile in ctm.runtime_range(k_tiles, unroll=1):
                self._issue(partial, work, first + k_tile, accumulate=False if promote else k_tile > 0)
                self._retire()
                for acc, part in zip(accs, partial, strict=True) if promote else ():
                    acc.store(acc.load() + part.load())
            return Accumulator(self.mma, accs, self.product.swapped, span=span)
        for k_tile in ctm.runtime_range(k_tiles, unroll=1):
            self._issue(accs, work, first + k_tile, accumulate=k_tile > 0)
            self.mma.wait(pending=1 if span is None else len(accs))
            if k_tile > 0:
                self.loads.release()
        return Accumulator(self.mma, accs, self.product.swapped, on_wait=self._retire, span=span)
