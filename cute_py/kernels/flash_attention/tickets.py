"""Work that persistent CTAs draw by ticket, so that all end together however long each piece takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ctm_py as ctm
import cute_py as cute

PlaceT = TypeVar("PlaceT", bound=tuple[ctm.Index, ...])


def in_bands(ticket: ctm.Index, heads: ctm.Index, tiles: ctm.Index, together: ctm.Index) -> tuple[ctm.Index, ctm.Index]:
    """The head and the tile. So many heads go `together`, tile by tile: few enough to share the L2 cache."""
    band, place = divmod(max(ticket, 0), max(together * tiles, 1))
    tile, member = divmod(place, max(min(together, heads - band * together), 1))
    return band * together + member, tile


class TicketQueue:
    """One warp `draw`s tickets from `counter[0]`, which starts at 0, and `followers` other threads `follow` it.

    A place is a named tuple of this `kind`, of integers from 0 on. One whose first is negative ends the work. Every
    thread of the block must reach the constructor, and then `cute.publish_barriers()`.
    """

    def __init__(self, counter: cute.TensorMut, followers: int, kind: Any) -> None:
        self.counter, self.count = counter, len(kind._fields)
        self.kind: Callable[..., Any] = kind
        self.places = cute.CpAsyncPipeline(1, followers, ctm.warp.SIZE, place=(ctm.Int32, cute.Layout(self.count)))

    def _publish(self, place_of: Callable[[ctm.Index], PlaceT]) -> PlaceT:
        ticket = ctm.Int32(0)
        if ctm.warp.lane() == 0:
            ticket = ctm.Int32(ctm.atomic.add(self.counter, 0, 1))
        place = place_of(max(ctm.warp.uniform(ticket), 0))
        with self.places.fill() as stage:
            if ctm.warp.lane() == 0:
                stage.place.store(cute.Fragment(map(ctm.Int32, place)))
        return place

    def draw(self, place_of: Callable[[ctm.Index], PlaceT]) -> Iterator[PlaceT]:
        """Each ticket is drawn as late as can be, so that no work waits for a busy CTA."""
        while True:
            place = self._publish(place_of)
            if place[0] < 0:
                break
            yield self.kind(*(max(number, 0) for number in place))

    def follow(self, place_of: Callable[[ctm.Index], PlaceT] | None = None) -> Iterator[Any]:
        """With `place_of`, a warpgroup of followers leads: its first warp also draws."""
        while True:
            if place_of is not None and ctm.warp.index() % (ctm.warpgroup.SIZE // ctm.warp.SIZE) == 0:
                self._publish(place_of)
            own = self.places.wait().place[min(ctm.warp.lane(), self.count - 1)]
            place = [ctm.warp.uniform(ctm.warp.shuffle(own, at)) for at in ctm.static_range(self.count)]
            self.places.release()
            if place[0] < 0:
                break
            yield self.kind(*(max(number, 0) for number in place))
