"""Where the modules of earlier releases are now."""

from cute_ir.moved import moved

moved("ctm_py", "ctm_py.intrinsics", "atomic block cluster coordinates external fence grid inline mbarrier memory")
moved("ctm_py", "ctm_py.intrinsics", "ordering thread tma tmem warp warpgroup")
moved("ctm_py", "ctm_py.numbers", "fast_math mapping math numpy_functions packed")
moved("ctm_py.runtime", "ctm_py.interop", "arrays dlpack driver")
moved("ctm_py.runtime", "ctm_py.runtime.cache", "store")
moved("ctm_py.runtime", "ctm_py.runtime.export", "bundle header")
moved("ctm_py.runtime", "ctm_py.runtime.launch", "gpu placement plan recording replay replay_keys simulated staging")
moved("ctm_py.runtime", "ctm_py.runtime.launch", "trials")
