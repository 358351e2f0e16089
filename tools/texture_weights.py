"""Rebuild the classifier's pretrained feature weights from timm's MobileNetV4-Conv-Small.

Usage: python tools/texture_weights.py
"""

import argparse

import safetensors.torch
import timm
import torch
from torch import nn

from coal_d2.io.files import write_bytes
from coal_d2.modeling.classifier import TEXTURE_WEIGHTS_PATH, build_texture_stages

TIMM_MODEL_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"
PIXEL_STD = 58  # ImageNet's standard deviation, for pixel values in [0, 255].


def find_layers(model: nn.Module, layer_type: type) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, layer_type)]


def convert_weights(timm_model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the float16 state dict of `build_texture_stages()` that computes `timm_model`'s first stages."""
    stages = build_texture_stages()
    target_convs = find_layers(stages, nn.Conv2d)
    source_convs = find_layers(timm_model, nn.Conv2d)
    source_norms = find_layers(timm_model, nn.BatchNorm2d)
    for target_conv, source_conv, source_norm in zip(target_convs, source_convs, source_norms):
        target_conv.load_state_dict(nn.utils.fuse_conv_bn_eval(source_conv, source_norm).state_dict())
    # The stages take mean-subtracted BGR values instead of normalized RGB.
    stem = target_convs[0]
    stem.weight.data = stem.weight.flip(1) / PIXEL_STD
    return {name: tensor.to(torch.float16).contiguous() for name, tensor in stages.state_dict().items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    weights = convert_weights(timm.create_model(TIMM_MODEL_NAME, pretrained=True).eval())
    metadata = {"source": f"timm/{TIMM_MODEL_NAME}", "licence": "Apache-2.0"}
    write_bytes(TEXTURE_WEIGHTS_PATH, safetensors.torch.save(weights, metadata))


if __name__ == "__main__":
    main()
