"""The model's weights, where the kernels can read them."""

import numpy as np

import ctm_py as ctm
from cute_py import kernels

from .checkpoint import checkpoint_folder, read_json, read_weights
from .config import Config
from .experts import Experts
from .generation import Generation
from .layers import Layer, project
from .quantization import ON_LOAD
from .token_kernels import embed


class Decoder:
    """`config` is as in config.json, and `weights` has the checkpoint's names. `options` are those of a launch.

    With a `torch_device` all arrays are torch tensors there, and `weights` may be too. On the host the kernels run in
    the simulator. `quantize` names a format for those linear layers that the checkpoint holds as floats, but the last.
    """

    def __init__(self, config, weights, torch_device=None, dtype="bf16", quantize=None, **options):
        self.config, self.torch_device, self.options = Config.parse(config), torch_device, options
        self.dtype, shapes = ctm.as_dtype(dtype).numpy, self.config.weight_shapes()
        if quantize not in (None, *ON_LOAD):
            raise ValueError(f"`quantize` is one of {', '.join(ON_LOAD)}, not {quantize!r}")
        self.quantize = quantize
        weights = self.config.mixture.as_in_a_checkpoint(weights) if self.config.mixture else weights
        for name, shape in self._stored_shapes(shapes, weights).items():
            if name not in weights:
                raise ValueError(f"the checkpoint has no {name}, which its model_type {config['model_type']!r} needs")
            if tuple(weights[name].shape) != shape:
                raise ValueError(f"{name} is {tuple(weights[name].shape)}, but the configuration makes it {shape}")

        def tensor(*names):
            return self.joined([weights[name] for name in names]) if names[0] in shapes else None

        def layer(number):
            prefix, is_sparse = f"model.layers.{number}", self.config.has_experts(number)
            names = (
                ["self_attn.q", "self_attn.k", "self_attn.v"],
                ["self_attn.o"],
                ["mlp.up"],
                ["mlp.gate"],
                ["mlp.down"],
            )
            modules = [[f"{prefix}.{name}_proj" for name in joined] for joined in names]
            biases = [tensor(*(f"{module}.bias" for module in joined)) for joined in modules]
            if self.config.quantization:  # one kernel multiplies by both
                self.config.quantization.shared_groups(weights, modules[2] + modules[3])
            qkv, attention_out = (self._linear(weights, joined) for joined in modules[:2])
            mlp = [None if is_sparse else self._linear(weights, joined) for joined in modules[2:]]
            experts = self._experts(weights, prefix) if is_sparse else None

            norms = "input_layernorm", "self_attn.q_norm", "self_attn.k_norm", "post_attention_layernorm"
            attention_norm, q_norm, k_norm, mlp_norm = (tensor(f"{prefix}.{name}.weight") for name in norms)
            return Layer._make((attention_norm, qkv, q_norm, k_norm, attention_out, mlp_norm, *mlp, *biases, experts))

        self.layers = [layer(number) for number in range(self.config.layers)]
        self.embedding, self.final_norm = tensor("model.embed_tokens.weight"), tensor("model.norm.weight")
        self.unembedding = self.embedding if self.config.tied else tensor("lm_head.weight")

    @classmethod
    def load(cls, name, **keywords):
        """From a folder, or by its name on the Hugging Face hub."""
        folder = checkpoint_folder(name)
        config = read_json(folder / "config.json")
        Config.parse(config)  # before gigabytes are read
        return cls(config, read_weights(folder), **keywords)

    def _is_packed(self, weights, module):
        return self.config.quantization is not None and f"{module}.qweight" in weights

    def _stored_shapes(self, shapes, weights):
        """With a quantised layer's tensors in place of its `weight`."""
        stored: dict[str, tuple[int, ...]] = {}
        for name, shape in shapes.items():
            module = name.removesuffix(".weight")
            is_packed = (module.endswith("_proj") or ".experts." in module) and self._is_packed(weights, module)
            stored |= self.config.quantization.tensor_shapes(module, *shape) if is_packed else {name: shape}
        return stored

    def _linear(self, weights, modules, experts=None):
        """The weights of these modules, one's outputs after another's, and cut into a matrix for each of `experts`."""
        packed = [self._is_packed(weights, module) for module in modules]
        if all(packed):
            return self.config.quantization.repacked(weights, modules, self, experts)
        if any(packed):
            raise ValueError(
                f"{modules[packed.index(True)]} is quantised, and so {modules[packed.index(False)]} must be"
            )
        matrix = self.joined([weights[f"{module}.weight"] for module in modules])
        matrix = matrix.reshape(experts, -1, matrix.shape[1]) if experts else matrix
        return kernels.quantize(matrix, self.quantize, **self.options) if self.quantize else matrix

    def _experts(self, weights, prefix):
        mixture = self.config.mixture
        router, *projections = mixture.modules(prefix)
        gate_up, down = (self._linear(weights, modules, mixture.count) for modules in projections)
        return Experts(self.joined([weights[f"{router}.weight"]]), gate_up, down, mixture.k, mixture.renormalize)

    def joined(self, parts, axis=0):
        """One after another, in the model's type and on its device."""
        if isinstance(parts[0], np.ndarray):
            return self.array(np.concatenate([part.astype(self.dtype, copy=False) for part in parts], axis))
        if self.torch_device is None:
            raise ValueError("weights that are not NumPy arrays need a `torch_device`")
        import torch

        moved = [part.detach().to(self.torch_device, getattr(torch, self.dtype.name)) for part in parts]
        return torch.cat(moved, axis) if len(moved) > 1 else moved[0].contiguous()

    def array(self, values):
        """A NumPy array, moved to where the model is."""
        if self.torch_device is None:
            return values
        import torch

        return torch.from_numpy(values.view(np.uint8)).view(getattr(torch, values.dtype.name)).to(self.torch_device)

    def embedded(self, text, positions):
        """The first hidden states of the tokens at `positions`, which is (batch, tokens), as rows."""
        hidden = ctm.empty((*positions.shape, self.config.width), self.dtype, like=self.embedding)
        embed.launch(self.embedding, text, positions, hidden, **self.options)
        return hidden.reshape(-1, self.config.width)

    def logits(self, hidden, out):
        """Of the last layer's hidden states."""
        project(hidden, self.unembedding, norm=self.final_norm, eps=self.config.eps, out=out, **self.options)

    def stream(self, prompts, new_tokens, temperature=0.0, seed=0, stop=()):
        """Yields what `generate` returns, again and again as it grows."""
        yield from Generation(self, prompts, new_tokens, temperature, seed).stream(stop)

    def generate(self, prompts, new_tokens, temperature=0.0, seed=0, stop=()):
        """For each prompt, a list of tokens, up to `new_tokens` more. They end before the first that is in `stop`."""
        for texts in self.stream(prompts, new_tokens, temperature, seed, stop):  # noqa: B007
            pass
        return texts
