"""Classifies an instance by the texture of the pixels in its mask."""

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

from coal_d2.processing.classifier_patches import PATCH_SIZE
from coal_d2.processing.model_spec import PRETRAINED_DIRECTORY

TEXTURE_WEIGHTS_PATH = PRETRAINED_DIRECTORY / "texture" / "features.safetensors"

_STAGE_WIDTHS = (32, 32, 64, 96)
_PATCHES_PER_INSTANCE = 2
_STATISTICS_PER_CHANNEL = 2  # The mean and the log of the standard deviation.
_PIXEL_MEAN = 114
_EPSILON = 1e-4


def _build_conv_layers(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, *, groups: int = 1, relu: bool = True
) -> list[nn.Module]:
    layers = [nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups)]
    if relu:
        layers.append(nn.ReLU(inplace=True))
    return layers


class _InvertedBottleneck(nn.Sequential):
    """MobileNetV4's universal inverted bottleneck."""

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        start_kernel: int = 0,
        middle_kernel: int = 0,
        stride: int = 1,
    ) -> None:
        """
        Args:
            start_kernel: the kernel size of the depthwise convolution before the expansion, or 0 for none.
            middle_kernel: the kernel size of the depthwise convolution after the expansion, or 0 for none.
        """
        layers = []
        if start_kernel:
            layers += _build_conv_layers(in_channels, in_channels, start_kernel, groups=in_channels, relu=False)
        layers += _build_conv_layers(in_channels, hidden_channels)
        if middle_kernel:
            layers += _build_conv_layers(
                hidden_channels, hidden_channels, middle_kernel, stride, groups=hidden_channels
            )
        layers += _build_conv_layers(hidden_channels, out_channels, relu=False)
        super().__init__(*layers)
        self.residual = stride == 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = super().forward(x)
        return x + out if self.residual else out


def build_texture_stages() -> nn.ModuleList:
    """Build the first four stages of MobileNetV4-Conv-Small, with its norms fused into the convolutions.

    Their input is BGR pixel values minus 114, and each stage has stride 2.
    """
    bottlenecks = [_InvertedBottleneck(64, 192, 96, start_kernel=5, middle_kernel=5, stride=2)]
    bottlenecks += [_InvertedBottleneck(96, 192, 96, middle_kernel=3) for _ in range(4)]
    return nn.ModuleList(
        [
            nn.Sequential(*_build_conv_layers(3, 32, 3, stride=2)),
            nn.Sequential(*_build_conv_layers(32, 32, 3, stride=2), *_build_conv_layers(32, 32)),
            nn.Sequential(*_build_conv_layers(32, 96, 3, stride=2), *_build_conv_layers(96, 64)),
            nn.Sequential(*bottlenecks, _InvertedBottleneck(96, 384, 96, start_kernel=3)),
        ]
    )


class LumpClassifier(nn.Module):
    """A linear layer over the mean and standard deviation of ImageNet features within an instance's mask.

    No parameter is trained by gradient descent, which would memorize a dataset of a hundred instances.
    `training.classifier_fit` fits the linear layer in closed form.
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.stages = build_texture_stages()
        self.stages.load_state_dict(safetensors.torch.load_file(TEXTURE_WEIGHTS_PATH))
        self.linear = nn.Linear(_PATCHES_PER_INSTANCE * _STATISTICS_PER_CHANNEL * sum(_STAGE_WIDTHS), num_classes)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.requires_grad_(False)

    def extract_features(self, patches: torch.Tensor) -> torch.Tensor:
        """Return the (N, D) inputs of the linear layer.

        Args:
            patches: (N, 2 * PATCH_SIZE, PATCH_SIZE, 4) BGR and mask values in [0, 255], from
                `extract_classifier_patches`.
        """
        patches = patches.reshape(-1, PATCH_SIZE, PATCH_SIZE, 4).permute(0, 3, 1, 2).to(self.linear.weight.dtype)
        x = patches[:, :3] - _PIXEL_MEAN
        mask = patches[:, 3:] / 255
        # Fill the background with the instance's mean color, so that the belt and the neighbors have no influence.
        x = x * mask + _compute_weighted_mean(x, mask) * (1 - mask)
        statistics = []
        for stage in self.stages:
            x = stage(x)
            mask = F.avg_pool2d(mask, 2)
            interior_weights = mask * mask * mask  # Cells on the boundary have little weight.
            mean = _compute_weighted_mean(x, interior_weights)
            variance = _compute_weighted_mean((x - mean).square(), interior_weights)
            log_std = (variance + _EPSILON).log() / 2
            statistics += [mean, log_std]
        return torch.cat(statistics, 1).reshape(-1, self.linear.in_features)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        """Return (N, num_classes) logits for `patches`, as described in `extract_features`."""
        return self.linear(self.extract_features(patches))


def _compute_weighted_mean(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return the (N, C, 1, 1) spatial mean of (N, C, H, W) `x` under (N, 1, H, W) `weights`."""
    weights = weights + _EPSILON
    return (x * weights).mean((2, 3), keepdim=True) / weights.mean((2, 3), keepdim=True)
