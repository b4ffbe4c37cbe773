"""Linear layers of 4 bits, as GPTQ and AWQ checkpoints store them."""

from dataclasses import dataclass

import numpy as np

from cute_py import ceil_div, kernels

ON_LOAD = ("int4", "mxfp4", "nvfp4", "mxfp8", "fp8_128x128")
_VERSIONS = ("gptq", "gptq_v2")
# By method: where a checkpoint has one of these settings, it must have one of these values.
_SUPPORTED: dict[str, dict[str, tuple]] = {
    "gptq": {"bits": (4,), "checkpoint_format": _VERSIONS, "format": _VERSIONS, "dynamic": ({},), "lm_head": (False,)},
    "awq": {
        "bits": (4,),
        "zero_point": (True,),
        **dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
    },
}
_SYMMETRIC_WORDS = {"gptq": 0x7777_7777, "gptq_v2": 0x8888_8888, "awq": 0x8888_8888}  # eight zero points of 8


def _on_host(tensor):
    return tensor if isinstance(tensor, np.ndarray) else tensor.detach().cpu().numpy()


def _by_expert(tensor, experts):
    return None if tensor is None else tensor.reshape(len(tensor), experts, -1).swapaxes(0, 1)


@dataclass(frozen=True)
class Quantization:
    """`layout` is "gptq", "gptq_v2" or "awq"."""

    layout: str
    group_size: int

    @staticmethod
    def parse(settings):
        """From the `quantization_config` of config.json."""
        settings = {name: getattr(value, "value", value) for name, value in settings.items() if value is not None}
        settings = {name: value.lower() if isinstance(value, str) else value for name, value in settings.items()}
        method, group_size = settings.get("quant_method"), settings.get("group_size", 128)
        if method not in _SUPPORTED:
            raise ValueError(f"this decoder needs a quantization_config of gptq or awq, but its method is {method!r}")
        for name, allowed in _SUPPORTED[method].items():
            if settings.get(name, allowed[0]) not in allowed:
                wanted = " or ".join(map(repr, allowed))
                raise ValueError(f"this decoder needs {method}'s {name} = {wanted}, not {settings[name]!r}")
        if group_size not in (-1, *(32 << doublings for doublings in range(12))):
            raise ValueError(
                f"this decoder needs a group_size that is -1 or a power of two from 32, not {group_size!r}"
            )
        version = settings.get("checkpoint_format", settings.get("format", "gptq"))
        return Quantization(version if method == "gptq" else method, group_size)

    def tensor_shapes(self, module, outputs, inputs):
        """Of what stands for one module's `weight`."""
        if inputs % 32 or outputs % 8:
            raise ValueError(f"int4 needs outputs in eights and inputs in 32s, but {module} is {(outputs, inputs)}")
        groups = 1 if self.group_size < 0 else ceil_div(inputs, self.group_size)
        qweight = (inputs, outputs // 8) if self.layout == "awq" else (inputs // 8, outputs)
        shapes = {"qweight": qweight, "qzeros": (groups, outputs // 8), "scales": (groups, outputs)}
        return {f"{module}.{name}": shape for name, shape in shapes.items()}

    def shared_groups(self, weights, modules):
        """The `g_idx` of modules that read the same input, or None if it is in order."""
        found: list = [
            _on_host(weights[name]) if (name := f"{module}.g_idx") in weights else None for module in modules
        ]
        found = [None if g_idx is None or self._is_in_order(g_idx) else g_idx for g_idx in found]
        if not all(np.array_equal(g_idx, found[0]) for g_idx in found):
            raise ValueError(f"{' and '.join(modules)} must have the same g_idx")
        if found[0] is not None and not self._is_in_order(np.sort(found[0])):
            raise ValueError(f"{modules[0]}.g_idx must put {self.group_size} inputs in each group")
        return found[0]

    def _is_in_order(self, g_idx):
        return np.array_equal(g_idx, np.arange(g_idx.size) // (g_idx.size if self.group_size < 0 else self.group_size))

    def repacked(self, weights, modules, model, experts=None):
        """The modules' outputs one after another, as the model's kernels take them. `experts` have equal shares."""
        qweight, qzeros = (
            np.concatenate([_on_host(weights[f"{module}.{name}"]) for module in modules], axis=1)
            for name in ("qweight", "qzeros")
        )
        scales = model.joined([weights[f"{module}.scales"] for module in modules], axis=1)
        is_symmetric = (qzeros.view(np.uint32) == _SYMMETRIC_WORDS[self.layout]).all()
        codes, zeros = model.array(qweight), None if is_symmetric else model.array(qzeros)
        if experts:
            if any(self.shared_groups(weights, [module]) is not None for module in modules):
                raise ValueError("this decoder takes no experts that were quantised with desc_act")
            codes, zeros, scales = (_by_expert(own, experts) for own in (codes, zeros, scales))
        if self.layout == "awq":
            return kernels.from_awq(codes, zeros, scales, group_size=self.group_size, **model.options)
        g_idx = self.shared_groups(weights, modules)
        settings = {"group_size": self.group_size, "checkpoint_format": self.layout, **model.options}
        return kernels.from_gptq(codes, zeros, scales, None if g_idx is None else model.array(g_idx), **settings)
