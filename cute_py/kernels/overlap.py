"""The released home of `cute.follow_previous_kernel`."""

from cute_py import follow_previous_kernel, publish_barriers

__all__ = ["follow_previous_kernel", "start_with_barriers_ready"]


def start_with_barriers_ready(next_starts_early: bool = True) -> None:
    publish_barriers()
    follow_previous_kernel(next_starts_early)
