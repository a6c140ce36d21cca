"""Samples for diffusers models, made from the arguments that `forward` takes and the config."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor

from fpconv.inference.torch.samples.sample import Sample
from fpconv.inference.torch.samples.signals import picture, speech

_PIXELS = 128  # the side of an autoencoder's picture, at most: 256 takes over a gigabyte
_LATENTS = 32  # and of a denoiser's
_TOKENS = 77
_TIMESTEPS = ((950, 250), (800, 100))  # of 1000: one early in denoising, and one late
_TEXT_WIDTHS = (
    "encoder_hid_dim",
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "cap_feat_dim",
    "cross_attention_dim",
)


def diffusers_sample(module: Any, which: int) -> Sample:
    if hasattr(module, "encode") and hasattr(module, "decode"):
        return _for_autoencoder(module, which)
    takes = signature(module.forward).parameters
    makers = _Denoising(module, which).makers()
    inputs = {name: makers[name]() for name in takes if name in makers}
    inputs = {name: value for name, value in inputs.items() if value is not None}
    for name, parameter in takes.items():
        named = parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        if named and parameter.default is Parameter.empty:
            if name not in makers:
                raise ValueError(f"fpconv does not know its argument {name}")
            inputs.setdefault(name)
    early, late = _TIMESTEPS[which]
    has_text = inputs.get("encoder_hidden_states", inputs.get("cap_feats")) is not None
    text = ", and random text embeddings" if has_text else ""
    return Sample(f"a generated picture noised to steps {early} and {late}{text}", kwargs=inputs)


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    value = next((config[name] for name in names if config.get(name)), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _convolves_in(module: Any, kind: type) -> bool:
    return any(isinstance(part, kind) for part in module.modules())


def _image(which: int, channels: int, side: int, frames: int = 0) -> Tensor:
    """Make a batch of one picture, from -1 to 1, or of frames that pan across it."""
    image = 2 * torch.from_numpy(picture(which, side, side)).permute(2, 0, 1) - 1
    image = image[torch.arange(channels) % 3]
    if frames:
        image = torch.stack([image.roll(frame, -1) for frame in range(frames)], 1)
    return image[None]


def _for_autoencoder(module: Any, which: int) -> Sample:
    config = module.config
    if "audio_channels" in config:
        sound = torch.from_numpy(speech(which, config["sampling_rate"], 1))
        what, given = "1 s of synthetic speech", sound.expand(1, config["audio_channels"], -1)
    else:
        is_video = _convolves_in(module.encoder, torch.nn.Conv3d)
        side = _PIXELS // 2 if is_video else _PIXELS
        side = min(max(_setting(config, "sample_size", default=side), 64), side)
        channels = 3 if is_video else _setting(config, "in_channels", default=3)
        given = _image(which, channels, side, frames=9 if is_video else 0)
        what = f"a generated {side}×{side} {'video' if is_video else 'picture'}"
    return Sample(f"{what}, encoded and decoded", (given,), forward=_round_trip)


def _round_trip(module: Any, given: Tensor) -> dict[str, Tensor]:
    """Encode and decode. The latents are an output too, as a pipeline works on them."""
    encoded = module.encode(given)[0]
    latents = encoded if isinstance(encoded, Tensor) else encoded.mode()
    frames = {"num_frames": 1} if "num_frames" in signature(module.decode).parameters else {}
    return {"sample": module.decode(latents, **frames)[0], "latents": latents}


class _Denoising:
    """The arguments of one step, for a batch of two."""

    def __init__(self, module: Any, which: int) -> None:
        self.module, self.config, self.which = module, module.config, which
        self.takes = signature(module.forward).parameters
        self.random = torch.Generator().manual_seed(which)
        self.steps = torch.tensor(_TIMESTEPS[which])
        self.tokens = _setting(self.config, "max_text_seq_length", default=_TOKENS)
        self.channels = _setting(self.config, "in_channels", default=4)
        size = _setting(self.config, "sample_size", "sample_width", default=_LATENTS)
        least = 2 ** len(self.config.get("down_block_types") or ())
        self.side = min(size, max(_LATENTS, least))
        # Flux and its kin take patches as a sequence, and times from 0 to 1.
        self.is_packed = bool({"img_ids", "img_shapes", "num_frames"} & self.takes.keys())
        self.side //= 2 if self.is_packed else 1

    def makers(self) -> dict[str, Callable[[], Any]]:
        config, side = self.config, self.side
        pooled = _setting(config, "pooled_projection_dim")
        guided = config.get("guidance_embeds")
        return {
            "sample": self._latents,
            "hidden_states": self._latents,
            "timestep": self._timestep,
            "encoder_hidden_states": self._text,
            "encoder_attention_mask": lambda: self._mask("encoder_attention_mask"),
            "encoder_hidden_states_mask": lambda: torch.ones(2, self.tokens, dtype=torch.bool),
            "pooled_projections": lambda: pooled and self._noise(2, pooled),
            "guidance": lambda: torch.full((2,), 3.5) if guided else None,
            "class_labels": self._classes,
            "added_cond_kwargs": self._conditions,
            "controlnet_cond": self._control,
            "img_ids": lambda: self._positions(1, side, side),
            "txt_ids": lambda: torch.zeros_like(self._positions(1, 1, self.tokens)),
            "img_shapes": lambda: [[(1, side, side)]] * 2,
            "x": lambda: list(self._latents().unsqueeze(2)),
            "t": lambda: 1 - self.steps / 1000,
            "cap_feats": lambda: list(self._noise(2, self.tokens, config["cap_feat_dim"])),
            "num_frames": lambda: 1,
            "height": lambda: side,
            "width": lambda: side,
        }

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.random)

    def _mask(self, name: str) -> Tensor | None:
        needed = self.takes[name].default is Parameter.empty
        return torch.ones(2, self.tokens, dtype=torch.long) if needed else None

    def _timestep(self) -> Tensor:
        from_zero_to_one = self.is_packed and "num_frames" not in self.takes
        return self.steps / 1000 if from_zero_to_one else self.steps

    def _latents(self) -> Tensor:
        frames_first = "sample_frames" in self.config
        is_video = frames_first or _convolves_in(self.module, torch.nn.Conv3d)
        frames = 2 if is_video and not self.is_packed else 0
        clean = _image(self.which, self.channels, self.side, frames)
        if "1D" in type(self.module).__name__:
            clean = clean.flatten(2)
        clean = (clean - clean.mean()) / clean.std()
        share = (self.steps / 1000).reshape(2, *[1] * (clean.ndim - 1))
        latents = (1 - share).sqrt() * clean + share.sqrt() * self._noise(2, *clean.shape[1:])
        if self.is_packed:
            return latents.flatten(2).transpose(1, 2)
        return latents.transpose(1, 2) if frames_first else latents

    def _text(self) -> Tensor | None:
        width = _setting(self.config, *_TEXT_WIDTHS)
        return self._noise(2, self.tokens, width) if width else None

    def _classes(self) -> Tensor | None:
        if self.config.get("class_embed_type") in ("projection", "simple_projection"):
            return self._noise(2, self.config["projection_class_embeddings_input_dim"])
        count = _setting(self.config, "num_class_embeds", "num_embeds_ada_norm")
        if self.config.get("class_embed_type") == "timestep":
            count = 1000
        return torch.randint(count, (2,), generator=self.random) if count else None

    def _conditions(self) -> dict[str, Tensor] | None:
        if getattr(self.module, "use_additional_conditions", False):
            return {"resolution": torch.full((2, 2), 1024.0), "aspect_ratio": torch.ones(2, 1)}
        if self.config.get("addition_embed_type") != "text_time":
            return None
        sizes = torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]] * 2)
        total = self.config["projection_class_embeddings_input_dim"]
        pooled = total - sizes.shape[1] * self.config["addition_time_embed_dim"]
        return {"text_embeds": self._noise(2, pooled), "time_ids": sizes}

    def _control(self) -> Tensor:
        stages = self.config.get("conditioning_embedding_out_channels")
        if not stages:
            return self._latents()
        channels = _setting(self.config, "conditioning_channels", default=3)
        image = _image(self.which, channels, self.side << len(stages) - 1)
        return (image.repeat(2, 1, 1, 1) + 1) / 2

    def _positions(self, *extents: int) -> Tensor:
        axes = len(self.config.get("axes_dims_rope") or extents)
        ranges = map(torch.arange, (*extents, *[1] * (axes - len(extents))))
        positions: Tensor = torch.cartesian_prod(*ranges).float()
        return positions
