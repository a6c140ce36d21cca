"""Scaled checkpoints made, and decoded, by compressed-tensors itself."""

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def _peaks(weight, shape, args):
    """The largest magnitude under each scale."""
    if args.strategy == "tensor":
        return weight.abs().max().reshape(shape)
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    pooled = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)
    return pooled.reshape(shape)


@torch.no_grad()
def quantise(model, preset, folder, **saving):
    """Save `model` quantised. It is left holding the library's own decoding of that."""
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        args, overall = module.quantization_scheme.weights, None
        peaks = _peaks(module.weight.float(), module.weight_scale.shape, args)
        for name, parameter in module.named_parameters():
            if name.startswith("input") and name.endswith("scale"):
                parameter.fill_(1)
        if hasattr(module, "weight_global_scale"):
            overall = generate_gparam(-peaks.max(), peaks.max())
            module.weight_global_scale.copy_(overall)
        module.weight_scale.copy_(calculate_qparams(-peaks, peaks, args, global_scale=overall)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    compressor.decompress_model(model)
