"""A checkpoint's config.json. One whose model this decoder would not compute is refused."""

from dataclasses import dataclass

from .experts import Mixture
from .quantization import Quantization
from .rope import SCALINGS

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mixtral")
# Where a checkpoint has one of these settings, it must have one of these values.
SUPPORTED = {
    "hidden_act": ("silu",),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_type": tuple(SCALINGS),
}
HEAD_DIMS = range(8, 129, 8)


def _require(name, value, allowed):
    if value not in allowed:
        raise ValueError(
            f"this decoder needs {name} = {' or '.join(map(repr, allowed))}, but the checkpoint has {value!r}"
        )


def _require_positive(settings, names, whose):
    for name in names:
        if not (isinstance(settings.get(name), int | float) and settings[name] > 0):
            raise ValueError(f"{whose} {name} must be a positive number, not {settings.get(name)!r}")


def _without_nulls(settings):
    return {name: value for name, value in settings.items() if value is not None}


def _rope_settings(settings):
    """Older checkpoints keep them under other names, and some at the top level."""
    rope = _without_nulls(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    context = "original_max_position_embeddings"
    rope[context] = settings.get(context) or rope.get(context) or settings.get("max_position_embeddings")
    base = 1e6 if settings.get("model_type") == "mixtral" else 10000
    return {"rope_type": rope.get("type", "default"), "rope_theta": settings.get("rope_theta", base)} | rope


@dataclass(frozen=True)
class Config:
    """`biased` names the projections that have a bias. With `qk_norm`, each query and key goes through RMSNorm."""

    layers: int
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: dict
    biased: frozenset
    qk_norm: bool
    tied: bool
    quantization: Quantization | None = None
    mixture: Mixture | None = None

    @staticmethod
    def parse(settings):
        settings = _without_nulls(settings)
        family = settings.get("model_type")
        _require("model_type", family, FAMILIES)
        rope = _rope_settings(settings)
        for name, value in (settings | rope).items():
            _require(name, value, SUPPORTED.get(name, (value,)))
        for kind in settings.get("layer_types", ()):
            _require("layer_types", kind, ("full_attention",))
        if family == "mixtral":  # the others heed it only with `use_sliding_window`
            _require("sliding_window", settings.get("sliding_window"), (None,))
        sizes = "num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"
        _require_positive(settings, sizes, "the checkpoint's")
        _require_positive(rope, SCALINGS[rope["rope_type"]][1], f"with rope_type {rope['rope_type']!r}, its")

        heads = settings["num_attention_heads"]
        kv_heads = settings.get("num_key_value_heads", heads)
        if kv_heads < 1 or heads % kv_heads:
            raise ValueError(f"the checkpoint's num_key_value_heads must divide its {heads} heads, but is {kv_heads}")
        head_dim = settings.get("head_dim", 128 if family == "qwen3" else settings["hidden_size"] // heads)
        if head_dim not in HEAD_DIMS:
            raise ValueError(f"this decoder needs a head_dim that is a multiple of 8 up to 128, not {head_dim!r}")
        biased = ["q", "k", "v"] if family == "qwen2" else ["q", "k", "v", "o"] * settings.get("attention_bias", False)
        if family == "llama" and settings.get("mlp_bias"):
            biased += ["up", "gate", "down"]
        return Config(
            layers=settings["num_hidden_layers"],
            vocabulary=settings["vocab_size"],
            width=settings["hidden_size"],
            mlp_width=settings["intermediate_size"],
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            eps=settings.get("rms_norm_eps", 1e-5 if family == "mixtral" else 1e-6),
            rope=rope,
            biased=frozenset(biased),
            qk_norm=family in ("qwen3", "qwen3_moe"),
            tied=settings.get("tie_word_embeddings", False),
            quantization=Quantization.parse(quantized) if (quantized := settings.get("quantization_config")) else None,
            mixture=Mixture.parse(settings),
        )

    def has_experts(self, layer):
        return self.mixture is not None and layer in self.mixture.layers

    def weight_shapes(self):
        """Of every tensor that the model reads, by its name in the checkpoint. Matrices are (outputs, inputs)."""
        width, queries, keys = self.width, self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {f"{at}_layernorm.weight": (width,) for at in ("input", "post_attention")}
        projections = {
            "self_attn": {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)},
            "mlp": {"up": (self.mlp_width, width), "gate": (self.mlp_width, width), "down": (width, self.mlp_width)},
        }
        for module, parts in projections.items():
            layer |= {f"{module}.{part}_proj.weight": shape for part, shape in parts.items()}
            layer |= {f"{module}.{part}_proj.bias": shape[:1] for part, shape in parts.items() if part in self.biased}
        if self.qk_norm:
            layer |= {f"self_attn.{part}_norm.weight": (self.head_dim,) for part in "qk"}
        shapes: dict[str, tuple[int, ...]] = {}
        for number in range(self.layers):
            prefix, is_sparse = f"model.layers.{number}", self.has_experts(number)
            shapes |= {f"{prefix}.{name}": own for name, own in layer.items() if not (is_sparse and "mlp." in name)}
            shapes |= self.mixture.weight_shapes(prefix, width) if self.mixture and is_sparse else {}
        shapes |= {"model.embed_tokens.weight": (self.vocabulary, width), "model.norm.weight": (width,)}
        return shapes if self.tied else shapes | {"lm_head.weight": (self.vocabulary, width)}
