"""PTX launched as the driver sees it. Its parameter is a struct: a tensor map, then a pointer. Every lane stores."""

import struct

import numpy as np

import cute_sim

PTX = """
.version 8.0
.target sm_90a
.entry store(.param .align 64 .b8 job[192]) {
  .reg .b32 %r<5>;
  .reg .b64 %rd<4>;
  .shared .align 128 .b8 tile[128];
  mov.u32 %r0, %tid.x;
  mov.u32 %r3, %cluster_ctarank;
  ld.param.u64 %rd0, [job+128];
  mad.wide.u32 %rd1, %r0, 4, %rd0;
  ld.global.u32 %r1, [%rd1];
  add.u32 %r1, %r1, %r3;
  mov.u32 %r2, tile;
  mad.lo.u32 %r4, %r0, 4, %r2;
  st.shared.u32 [%r4], %r1;
  fence.proxy.async;
  bar.sync 0;
  mov.u64 %rd2, job;
  cvta.param.u64 %rd3, %rd2;
  cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd3, {0, %r3}], [%r2];
  cp.async.bulk.commit_group;
  cp.async.bulk.wait_group 0;
  ret;
}
"""

source, result = np.arange(32, dtype=np.int32), np.zeros((2, 32), np.int32)
job = struct.pack("128sQ56x", cute_sim.TensorMap(result, (1, 32)).encode(), source.ctypes.data)
cute_sim.run(PTX, "store", grid=2, block=32, cluster=2, args=[job], memory={"source": source, "result": result})
assert (result == [source, source + 1]).all()
