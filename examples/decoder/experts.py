"""Mixtures of experts, as Qwen3-MoE and Mixtral configure and store them."""

from dataclasses import dataclass
from typing import NamedTuple

# By model_type: a checkpoint's name for the block, and for an expert's gate, up and down projections.
NAMES = {"qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"), "mixtral": ("block_sparse_moe", "w1", "w3", "w2")}


class Experts(NamedTuple):
    """The arguments of `kernels.moe`."""

    router: object
    gate_up: object
    down: object
    k: int
    renormalize: bool


@dataclass(frozen=True)
class Mixture:
    """Each token of the `layers` goes to `k` of `count` experts."""

    names: tuple
    layers: frozenset
    count: int
    k: int
    width: int
    renormalize: bool

    @staticmethod
    def parse(settings):
        """None for a family that has no experts."""
        if (family := settings["model_type"]) not in NAMES:
            return None
        is_mixtral = family == "mixtral"
        sizes = {
            "number of experts": settings.get("num_experts", settings.get("num_local_experts")),
            "num_experts_per_tok": settings.get("num_experts_per_tok"),
            "width of an expert": settings.get("intermediate_size" if is_mixtral else "moe_intermediate_size"),
            "decoder_sparse_step": settings.get("decoder_sparse_step", 1),
        }
        for name, size in sizes.items():
            if type(size) is not int or size < 1:
                raise ValueError(f"the checkpoint's {name} must be a positive whole number, not {size!r}")
        count, k, width, step = sizes.values()
        layers = frozenset(range(step - 1, settings["num_hidden_layers"], step)) - {
            *settings.get("mlp_only_layers", ())
        }
        return Mixture(NAMES[family], layers, count, k, width, is_mixtral or settings.get("norm_topk_prob", False))

    def modules(self, prefix):
        """The names of the router, of each expert's gate and up projections in turn, and of their down projections."""
        block, *projections = self.names
        gates, ups, downs = (
            [f"{prefix}.{block}.experts.{at}.{name}" for at in range(self.count)] for name in projections
        )
        return f"{prefix}.{block}.gate", [name for pair in zip(gates, ups, strict=True) for name in pair], downs

    def weight_shapes(self, prefix, hidden):
        router, gate_up, down = self.modules(prefix)
        shapes = {router: (self.count, hidden)} | dict.fromkeys(gate_up, (self.width, hidden))
        return {f"{name}.weight": shape for name, shape in (shapes | dict.fromkeys(down, (hidden, self.width))).items()}

    def as_in_a_checkpoint(self, weights):
        """A `state_dict()` of transformers 5 has all of a layer's experts in two tensors."""
        found = dict(weights)
        for prefix in (f"model.layers.{number}" for number in self.layers):
            stacked = [f"{prefix}.mlp.{name}" for name in ("gate.weight", "experts.gate_up_proj", "experts.down_proj")]
            if all(name in weights for name in stacked):
                (router, gate_up, down), (router_name, *names) = map(weights.get, stacked), self.modules(prefix)
                halves = [half for expert in gate_up for half in (expert[: self.width], expert[self.width :])]
                matrices = zip([router_name, *names[0], *names[1]], [router, *halves, *down], strict=False)
                found |= {f"{name}.weight": matrix for name, matrix in matrices}
        return found
