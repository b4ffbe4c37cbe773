"""Finding a race with no GPU, and fixing it.

Each thread writes one element of shared memory and reads another thread's. On a GPU the broken kernel may well give the
right answer. The simulator stops it on every run, and names both lines.
"""

import numpy as np

import ctm_py as ctm
import cute_py as cute
import cute_sim

THREADS = 64


@ctm.kernel(block=THREADS)
def reverse(values: cute.TensorMut, fixed: ctm.Const[bool]):
    thread = ctm.thread.index()
    staged = cute.shared_tensor(values.dtype, THREADS)
    staged[thread] = values[thread]
    if fixed:
        ctm.block.sync()  # every write comes before every read
    values[thread] = staged[THREADS - 1 - thread]


def main(**launch_options):
    try:
        reverse.launch(np.arange(THREADS), fixed=False, grid=1, **{**launch_options, "device": "sim"})
    except cute_sim.SimulationError as error:
        assert error.kind == "race"
        print(f"Without the barrier:\n{error}\n")
    else:
        raise AssertionError("the simulator missed the race")

    values = np.arange(THREADS)
    reverse.launch(values, fixed=True, grid=1, **launch_options)
    np.testing.assert_array_equal(values, np.arange(THREADS)[::-1])
    print("With it, the values come back reversed.")


if __name__ == "__main__":
    main()
