from arrays import BF16, small_integers
from mutation import assert_mutants_are_reported, captured_launch

from cute_py.kernels import GemmConfig, gemm

HARMLESS = {
    "remove griddepcontrol.wait #[12]": "one is for a block with no work, and the epilogue follows the producer's wait",
    "* mbarrier.try_wait #2": "the producer ends by waiting for both stages, and the later release implies the earlier",
}


def test_every_break_in_the_hopper_gemm_is_reported():
    """Three tiles for each block and three steps for each tile, so that every buffer is used again."""
    a, b = small_integers((768, 192), BF16, 1), small_integers((256, 192), BF16, 2).T
    config = GemmConfig((128, 128, 64), (2, 1), stages=2)
    launch = captured_launch(lambda: gemm(a, b, config=config, arch="sm_90a"))
    assert_mutants_are_reported(launch, HARMLESS)
