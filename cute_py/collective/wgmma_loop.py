"""Hopper's mainloop: each consumer warpgroup issues wgmmas on a stage, and leaves one k-tile's in flight."""

from __future__ import annotations

import ctm_py as ctm

from ..mma.choice import wgmma_for
from ..mma.tiled import gemm
from ..pipeline.rings import Stage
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

    def _a_operands(self, stage: Stage, work: object, k_tile: Index) -> dict[str, Tensor]:
        """As wgmma takes them: in registers once transformed, and otherwise in the stage."""

        def prepared(operand: Operand) -> Tensor:
            if not operand.transform:
                return self.mma.partition_a(stage[operand.name])
            subtile = self.mma.a_subtile(operand.shape)
            operand.transform_into(subtile, stage, work, k_tile)
            return subtile.registers

        return {left.name: prepared(left) for left in dict.fromkeys(left for left, _ in self.product.pairs)}

    def _issue(self, accs: list[TensorMut], work: object, k_tile: Index, accumulate: bool | ctm.Scalar) -> None:
        stage = self.loads.wait()
        lefts = self._a_operands(stage, work, k_tile)
        ctm.warpgroup.mma_fence()
        for acc, (left, right) in zip(accs, self.product.pairs, strict=True):
            gemm(self.mma, acc, lefts[left.name], self.mma.partition_b(stage[right.name]), accumulate)
        ctm.warpgroup.mma_commit()

    def _retire(self) -> None:
        self.mma.wait()
        self.loads.release()

    def _accumulators(self, initial: float | None = None) -> list[TensorMut]:
        return [self.mma.accumulator(self.product.mma_shape, "acc", initial=initial) for _ in self.product.bs]

    def multiply(self, work: object, k_tiles: Index, first: Index) -> Accumulator:
        promote = self.product.promote
        if promote or self.product.transformed:  # the registers of a k-tile are needed again for the next
            accs = self._accumulators(0 if promote else None)
            for k_tile in ctm.runtime_range(k_tiles, unroll=1):
                partial = self._accumulators() if promote else accs
                self._issue(partial, work, first + k_tile, accumulate=False if promote else k_tile > 0)
                self._retire()
                for acc, part in zip(accs, partial, strict=True) if promote else ():
                    acc.store(acc.load() + part.load())
            return Accumulator(self.mma, accs, self.product.swapped)
        accs = self._accumulators()
        for k_tile in ctm.runtime_range(k_tiles, unroll=1):
            self._issue(accs, work, first + k_tile, accumulate=k_tile > 0)
            self.mma.wait(pending=1)
            if k_tile > 0:
                self.loads.release()
        return Accumulator(self.mma, accs, self.product.swapped, on_wait=self._retire)
