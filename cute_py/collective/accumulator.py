"""The result of a mainloop, whether it lies in registers or in tensor memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ctm_py as ctm

from ..mma.interface import Mma, Subtile
from ..tensor.tensor import TensorMut


@ctm.traced
class Accumulator:
    """One tile of a @ bᵀ for each B of a mainloop, in the layout of `mma`, or transposed if it is `swapped`.

    The last MMA may still be running, so that an epilogue can fetch its inputs meanwhile.
    With a `span`, only so much of the MMA's N holds the product.
    """

    def __init__(
        self,
        mma: Mma,
        products: Sequence[TensorMut],
        swapped: bool = False,
        on_wait: Callable[[], None] | None = None,
        on_release: Callable[[], None] | None = None,
        span: ctm.Scalar | None = None,
    ) -> None:
        self.mma, self.products, self.swapped, self.span = mma, tuple(products), swapped, span
        self._on_wait, self._on_release = on_wait, on_release
        self._complete = self._released = False

    def wait(self) -> None:
        """Waits until the values are final."""
        if not self._complete and self._on_wait:
            self._on_wait()
        self._complete = True

    def subtiles(self, width: int, product: int = 0, *, wait: bool = True) -> list[Subtile]:
        """A product in subtiles that span `width` of the MMA's N. Without `wait`, call that before `values()`."""
        if self._released is not False:
            raise ctm.KernelError(
                "this accumulator has been released, and may hold the next tile by now",
                remedy="Release it after its last use: pass release=False to an earlier `store`.",
            )
        if wait:
            self.wait()
        subtiles = self.mma.subtiles(self.products[product], width)
        return [subtile.T for subtile in subtiles] if self.swapped else subtiles

    def covers(self, subtile: Subtile) -> bool | ctm.Bool:
        """Whether one of `subtiles` starts within the `span`."""
        mode = 0 if self.swapped else 1
        return self.span is None or subtile.index[mode] * subtile.shape[mode] < self.span

    def release(self) -> None:
        """Lets the MMAs of a later tile overwrite it. `Mainloop.run` does so after the epilogue at the latest."""
        self.wait()
        if not self._released and self._on_release:
            self._on_release()
        self._released = True
