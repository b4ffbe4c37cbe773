"""Two warpgroups share one tile of scores in tensor memory."""

import numpy as np
import pytest
from arrays import normal

import cute_sim
from cute_py.kernels import AttentionConfig, attention
from cute_py.kernels.flash_attention.recipes import exact_attention


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "seed"),
    [(None, 1), (None, 2), (AttentionConfig((256, 48), stages=1), 3), (AttentionConfig((128, 128), stages=3), 4)],
)
def test_in_any_order_of_warps(config, seed):
    q, k, v = (normal((1, 2, tokens, 64), np.float16, tokens) for tokens in (300, 390, 391))
    v, simulator = v[:, :, :390], {"seed": seed, "multiprocessors": 1}
    got = attention(q, k, v, True, config=config, arch="sm_100a", simulator=simulator)
    np.testing.assert_allclose(got, exact_attention(q, k, v, ahead=0)[0], atol=2e-3)


def test_the_queries_are_read_once_for_128_keys():
    q, k, profile = normal((1, 1, 256, 128), np.float16), normal((1, 1, 256, 128), np.float16, 1), cute_sim.Profile()
    attention(q, k, k, arch="sm_100a", simulator={"profile": profile})
    steps, warpgroups = 2, 2
    assert profile.kernels[0].total("tcgen05.mma").async_shared_bytes == steps * q.nbytes + warpgroups * 2 * k.nbytes
