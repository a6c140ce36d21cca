"""The architectures that fpconv writes for llama.cpp, and the settings and tensors that each has.

A record says what llama.cpp's graph, in its `src/models/`, can do. A config that asks for more is
refused, as llama.cpp would run it without a word and give other answers.
"""

from collections.abc import Iterator, Mapping
from math import pi
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import MODEL_ARCH

from fpconv.core.errors import InputError, some_of
from fpconv.kernels.conversion import Words
from fpconv.llamacpp import beyond_us
from fpconv.storage.jsonfile import CONFIG

Json = Mapping[str, Any]
Shape = tuple[int, ...]

EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


class Architecture(NamedTuple):
    """How one of transformers' model types runs in llama.cpp."""

    name: MODEL_ARCH
    defaults: Mapping[str, Any] = {}  # transformers' own, where they are not those of `_DEFAULTS`
    needs: Mapping[str, Any] = {}  # the settings of which llama.cpp has only this value
    multipliers: Mapping[str, str] = {}  # the config's key for each of GGUF's
    expert_width: str = ""  # the config's key for it, if there are experts
    shared_width: str = ""  # the same for an expert that every token goes through
    gates_shared: bool = False  # that expert has a router of its own
    # Its RoPE turns neighbouring rows of q and k together, and takes a factor for each frequency.
    # Otherwise, as in transformers, it turns rows that lie half a head apart.
    pairs_neighbours: bool = False
    norms_heads: bool = False
    biases_qkv: bool = False  # q, k and v have biases, and the heads are as wide as the model
    scales_mlp: bool = False  # it applies the global scales of MLPs, as it does those of attention


_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_DEFAULTS = {
    **_NO_BIASES,
    **_ALL_SPARSE,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "norm_topk_prob": False,
    "qkv_bias": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
_WINDOW_OFF = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}

_LLAMA = Architecture(
    MODEL_ARCH.LLAMA, {"use_sliding_window": False}, pairs_neighbours=True, scales_mlp=True
)
_QWEN2 = Architecture(MODEL_ARCH.QWEN2, _WINDOW_OFF, biases_qkv=True)
_QWEN3 = Architecture(
    MODEL_ARCH.QWEN3, _WINDOW_OFF | {"head_dim": 128}, _NO_BIASES, norms_heads=True, scales_mlp=True
)
_GRANITE = _LLAMA._replace(
    name=MODEL_ARCH.GRANITE,
    defaults={**_LLAMA.defaults, **dict.fromkeys(_MULTIPLIERS.values(), 1.0)},
    multipliers=_MULTIPLIERS,
    scales_mlp=False,
)
_GRANITE_MOE = _GRANITE._replace(name=MODEL_ARCH.GRANITE_MOE, expert_width="intermediate_size")

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(
        defaults={"max_position_embeddings": 131072, "sliding_window": 4096}
    ),
    "mixtral": _LLAMA._replace(
        defaults={"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        expert_width="intermediate_size",
    ),
    "qwen2": _QWEN2,
    "qwen2_moe": _QWEN2._replace(
        name=MODEL_ARCH.QWEN2MOE,
        needs=_ALL_SPARSE | {"norm_topk_prob": False, "qkv_bias": True},
        expert_width="moe_intermediate_size",
        shared_width="shared_expert_intermediate_size",
        gates_shared=True,
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3._replace(
        name=MODEL_ARCH.QWEN3MOE,
        defaults=_WINDOW_OFF,
        needs=_NO_BIASES | _ALL_SPARSE | {"norm_topk_prob": True},
        expert_width="moe_intermediate_size",
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE._replace(shared_width="shared_intermediate_size"),
}

# What llama.cpp's YaRN always has, besides the factor and the original length.
_YARN = {
    **dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim")),
    **{"beta_fast": 32, "beta_slow": 1, "truncate": True},
}


def applies_global_scale(architecture: Architecture | None, name: str, has_bias: bool) -> bool:
    """Whether llama.cpp is known to multiply this weight's products by its global scale.

    Where it does not, it still loads the scale. In an MLP it multiplies the bias too.
    """
    if not (architecture and name.startswith("blk.")):
        return False
    return ".ffn_" not in name or (architecture.scales_mlp and not has_bias)


def architecture_named(name: object) -> Architecture | None:
    """Find a record by the name that a GGUF file gives."""
    return next((a for a in ARCHITECTURES.values() if gguf.MODEL_ARCH_NAMES[a.name] == name), None)


class Hyperparameters:
    """A model's config, checked against what llama.cpp runs. Raises InputError."""

    def __init__(self, where: object, config: Json) -> None:
        self.where, self.model_type = where, str(config.get("model_type"))
        if self.model_type not in ARCHITECTURES:
            known = some_of(ARCHITECTURES, len(ARCHITECTURES))
            raise beyond_us(
                where, f"it is a {self.model_type:.40} model, and fpconv writes GGUF for {known}"
            )
        self.architecture = record = ARCHITECTURES[self.model_type]
        self._config = config = {**_DEFAULTS, **record.defaults, **config}
        if "AutoModelForCausalLM" in str(config.get("auto_map")):
            raise beyond_us(where, "it runs on code of its own")
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise self._malformed("rope_parameters")
        self._rope_type = rope.get("rope_type") or rope.get("type") or "default"
        config["original_max_position_embeddings"] = config["max_position_embeddings"]
        config |= rope
        self._require({"hidden_act": "silu", "partial_rotary_factor": 1, **record.needs})
        self.layers, self.width = self._count("num_hidden_layers"), self._count("hidden_size")
        self.vocabulary_size = self._count("vocab_size")
        self.heads = self._count("num_attention_heads")
        self.kv_heads = self._count("num_key_value_heads", self.heads)
        self.head_size = self._count("head_dim", self.width // self.heads)
        if self.head_size % 2 or self.heads % self.kv_heads:
            raise self._malformed("heads")
        if record.biases_qkv and self.heads * self.head_size != self.width:
            raise beyond_us(where, f"llama.cpp has no head_dim for {self.model_type}")
        counted_as = "num_experts" if config.get("num_experts") else "num_local_experts"
        self.experts = self._count(counted_as) if record.expert_width else 0
        self.is_tied = bool(config.get("tie_word_embeddings"))
        self.context = self._count("max_position_embeddings")
        has_window = config.get("use_sliding_window", True) and config.get("sliding_window")
        # llama.cpp has no window for these, and within one there is no difference.
        self.window = min(
            self._count("sliding_window") if has_window else self.context, self.context
        )

    def _malformed(self, key: str) -> InputError:
        return InputError(f"{self.where}: its {CONFIG} has no sound {key}; download it again")

    def _count(self, key: str, default: int | None = None) -> int:
        value = self._config.get(key) or default
        if not (type(value) is int and 0 < value < 1 << 32):
            raise self._malformed(key)
        return value

    def _number(self, key: str) -> float:
        value: Any = self._config.get(key)
        if not (type(value) in (int, float) and 0 < value < np.finfo(np.float32).max.item()):
            raise self._malformed(key)
        return float(value)

    def _require(self, needs: Json) -> None:
        for key, needed in needs.items():
            if (value := self._config.get(key)) not in (None, needed):
                raise beyond_us(
                    self.where, f"fpconv knows no way to give llama.cpp its {key} of {value!s:.40}"
                )

    def _shared_width(self) -> int:
        key = self.architecture.shared_width
        return self._count(key) if self._config.get(key) else 0

    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Add the settings to a file's metadata."""
        record = self.architecture
        writer.add_block_count(self.layers)
        writer.add_context_length(self.window)
        writer.add_vocab_size(self.vocabulary_size)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self._count("intermediate_size"))
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self._number("rms_norm_eps"))
        for key, stated in record.multipliers.items():
            writer.add_float32(f"{writer.arch}.{key}", self._number(stated))
        if self.experts:
            if (used := self._count("num_experts_per_tok")) > self.experts:
                raise self._malformed("num_experts_per_tok")
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(used)
            writer.add_expert_feed_forward_length(self._count(record.expert_width))
        if shared := self._shared_width():
            writer.add_expert_shared_feed_forward_length(shared)
        self._describe_rope(writer)

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        kind = self._rope_type
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self._number("rope_theta"))
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(self._number("factor"))
        if kind == "yarn":
            self._require(_YARN)
            writer.add_rope_scaling_orig_ctx_len(self._count("original_max_position_embeddings"))
        # Dynamic scaling only starts past the context's length.
        elif kind not in ("default", "dynamic", "linear") and self.rope_factors() is None:
            raise beyond_us(
                self.where, f"fpconv writes no {kind!s:.40} RoPE scaling for {self.model_type}"
            )

    def rope_factors(self) -> Words | None:
        """Compute what each frequency is divided by, if the model scales them as Llama 3.1 does."""
        if not (self._rope_type == "llama3" and self.architecture.pairs_neighbours):
            return None
        low, high = self._number("low_freq_factor"), self._number("high_freq_factor")
        exponents = np.arange(0, self.head_size, 2) / self.head_size
        wavelengths = 2 * pi * self._number("rope_theta") ** exponents
        turns = self._count("original_max_position_embeddings") / wavelengths
        # A frequency that turns often in the original context stays, and a slow one is scaled.
        unscaled = np.interp(turns, (low, high), (0, 1))
        factors: Words = 1 / (unscaled + (1 - unscaled) / self._number("factor"))
        return factors.astype(np.float32)

    def list_shapes(self) -> Iterator[tuple[str, Shape]]:
        """Yield the name and shape of each tensor that llama.cpp loads, but for scales."""
        yield from dict.fromkeys((EMBEDDING, HEAD), (self.vocabulary_size, self.width)).items()
        yield "output_norm.weight", (self.width,)
        shapes = self._layer_shapes()
        for layer in range(self.layers):
            yield from ((f"blk.{layer}.{name}", shape) for name, shape in shapes.items())

    def _layer_shapes(self) -> dict[str, Shape]:
        record, width, config = self.architecture, self.width, self._config
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size

        def mlp(ending: str, inner: int, *stack: int) -> dict[str, Shape]:
            up, down = (*stack, inner, width), (*stack, width, inner)
            return {f"ffn_gate{ending}": up, f"ffn_up{ending}": up, f"ffn_down{ending}": down}

        weights: dict[str, Shape] = {"attn_q": (queries, width), "attn_k": (keys, width)}
        weights["attn_v"] = keys, width
        biased = [*weights] if record.biases_qkv else []
        weights["attn_output"] = width, queries
        biased = biased or ([*weights] if config["attention_bias"] else [])
        if self.experts:
            weights |= mlp("_exps", self._count(record.expert_width), self.experts)
            weights["ffn_gate_inp"] = self.experts, width
        else:
            weights |= (dense := mlp("", self._count("intermediate_size")))
            biased += dense if config["mlp_bias"] else ()
        if shared := self._shared_width():
            weights |= mlp("_shexp", shared)
        if record.gates_shared:
            weights["ffn_gate_inp_shexp"] = 1, width
        weights |= dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
        if record.norms_heads:
            weights |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,))
        biases = {f"{name}.bias": weights[name][:1] for name in biased}
        return {f"{name}.weight": shape for name, shape in weights.items()} | biases
