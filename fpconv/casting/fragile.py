"""Tensors that a cast does not narrow, and why. `--all` turns the list off."""

import re
from typing import NamedTuple

from fpconv.containers.base import Tensor
from fpconv.core.formats import Format
from fpconv.source.loaders import Loader


class Fragile(NamedTuple):
    ending: str  # a regular expression for the last dotted parts of a name
    reason: str
    only_range: bool = False  # only formats with a small range, such as float16, do harm
    guess: bool = False  # at what a loader does, for when no config names the architecture


FRAGILE = (
    Fragile(r"\w*inv_freq\w*", "RoPE frequencies, whose error grows with the position"),
    Fragile(r"e_score_correction_bias", "close values that decide between experts"),
    Fragile(r"running_(mean|var)", "running statistics, which span too wide a range"),
    Fragile(
        r"\w*alphas_cumprod\w*|alphas|betas|(log_)?sigmas|posterior_(\w*variance\w*|mean_coef\d)",
        "a noise schedule, whose values near 1 would become 1",
    ),
    Fragile(r"\w*ema\w*[._]decay|decay", "an EMA decay, which would become 1"),
    Fragile(
        r"(\w*_)?optim(i[sz]er)?(s|_\w+|\d+)?\..*|(max_)?exp_avg(_sq\w*)?|momentum_buffer|state\.\d+\.\w+",
        "optimizer state, which underflows or stops counting",
    ),
    Fragile(
        r"(global_)?step|epoch|iteration|num_updates|(callbacks|lr_schedulers?)\..*",
        "a trainer's counters and scores",
    ),
    Fragile(
        r"DenseReluDense\.wo\.weight", "T5's wo, whose activations pass 65504", only_range=True
    ),
    Fragile(r"expert_bias", "close values that decide between experts"),
    Fragile(r"gate\.weight", "a router, which loaders hold in float32", guess=True),
    Fragile(
        r"scale_shift_table|time_embedder\.[\w.]+", "diffusers holds it in float32", guess=True
    ),
    Fragile(
        r"(weight|input|output|activation|k|v|kv)_(global_)?scale(_inv|_2)?|scale_(weight|input)|scaled_fp8",
        "a quantisation scale or marker",
    ),
)

# One pass settles the many names that match nothing.
_ANY = re.compile(
    rf"(?:^|[./])(?:{'|'.join(f'(?P<n{i}>{f.ending})' for i, f in enumerate(FRAGILE))})\Z"
)


_MOST_EXPERTS = 1024  # a taller matrix called gate is that of a gated MLP


def fragility(tensor: Tensor, target: Format, loader: Loader) -> str | None:
    """Why the tensor should not be narrowed to `target`, if there is a reason."""
    if tensor.follows_model:
        return None
    path_ends = tensor.name.removesuffix(tensor.local_name).rfind("/")  # its file's name is no hint
    match = _ANY.search(tensor.name[path_ends + 1 :][-300:])
    if match and match.lastgroup:
        entry = FRAGILE[int(match.lastgroup[1:])]
        is_tall = len(tensor.shape) == 2 and tensor.shape[0] > max(tensor.shape[1], _MOST_EXPERTS)
        unfounded = entry.guess and (
            loader.knows_architecture or (is_tall and "gate" in entry.ending)
        )
        if not (unfounded or (entry.only_range and target.max_exponent >= 32)):
            return entry.reason
    if loader.library and loader.holds_in_float32(tensor.local_name, target):
        return f"{loader.library} holds it in float32"
    return None
