"""Where the modules of earlier releases are now."""

from cute_ir.moved import moved

moved("cute_py", "cute_py.tensor", "allocation coordinates fragment masks tensor tiling")
moved("cute_py", "cute_py.copies", "tma", copies="threads", matrix_copy="matrices")
moved("cute_py", "cute_py.mma", "operands relayout scales tcgen05 tmem", mma="tiled")
moved("cute_py", "cute_py.pipeline", "stores", pipelines="rings", tmem_pipelines="tmem")
moved("cute_py", "cute_py.cooperative", "reductions teams")
moved("cute_py", "cute_py.collective", scheduling="schedulers", turns="ping_pong")

_KERNELS = "cute_py.kernels"
moved(_KERNELS, f"{_KERNELS}.matmul", matmul="call", gemm_problem="config", gemm_choice="choice")
moved(_KERNELS, f"{_KERNELS}.blockscaled", blockscaled_matmul="call")
moved(_KERNELS, "cute_py.host", blockscaled_tensor="block_scaled", gemm_operands="staging")
moved(_KERNELS, f"{_KERNELS}.blockscaled", blockscaled_convert="convert", blockscaled_gemv="gemv")
moved(_KERNELS, f"{_KERNELS}.flash_attention", attention_prefill="call", attention_problem="problem")
moved(_KERNELS, f"{_KERNELS}.flash_attention", attention_softmax="softmax", attention_sm90="wgmma")
moved(_KERNELS, f"{_KERNELS}.flash_attention", attention_sm100="tcgen05", attention_mma_sync="mma_sync")
moved(_KERNELS, f"{_KERNELS}.decoding", decode="call", decode_cache="cache", decode_split="kernel")
moved(_KERNELS, f"{_KERNELS}.rows", "normalization reduction rotary row", row_launch="launch")
moved(_KERNELS, f"{_KERNELS}.pointwise", "activations gating transposition", pointwise="call")

moved("cute_py.cli", "cute_py", "jobs")
