"""Layers that several components use."""

from collections.abc import Callable

import torch
from detectron2.layers import Conv2d, get_norm
from torch.nn import functional as F

Activation = Callable[[torch.Tensor], torch.Tensor]

_MEAN_REMOVAL_FRACTION = 0.9


class ContrastConv(Conv2d):
    """A stem convolution that subtracts most of each kernel's mean from it.

    Brightness varies far more than texture does, so it would dominate the texture that distinguishes coal from
    gangue. The reparameterization is invertible: any kernel can still be learned, and only the order changes.
    """

    @property
    def effective_weight(self) -> torch.Tensor:
        """The (C_out, C_in, K, K) kernels that are applied to the input."""
        return self.weight - _MEAN_REMOVAL_FRACTION * self.weight.mean((1, 2, 3), keepdim=True)

    @staticmethod
    def invert_mean_removal(effective_weight: torch.Tensor) -> torch.Tensor:
        """Return the value of `weight` that results in `effective_weight`."""
        mean_gain = _MEAN_REMOVAL_FRACTION / (1 - _MEAN_REMOVAL_FRACTION)
        return effective_weight + mean_gain * effective_weight.mean((1, 2, 3), keepdim=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.conv2d(x, self.effective_weight, self.bias, self.stride, self.padding)
        if self.norm is not None:
            x = self.norm(x)
        return self.activation(x)


def build_conv_unit(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 3,
    *,
    norm: str = "BN",
    activation: Activation | None = F.relu_,
    stride: int = 1,
    remove_mean: bool = False,
) -> Conv2d:
    """Build a convolution with its norm and activation, padded so that only `stride` changes the spatial size.

    Args:
        norm: a name that `detectron2.layers.get_norm` accepts. With "", the convolution has a bias instead.
        remove_mean: whether to build a `ContrastConv`.
    """
    conv_class = ContrastConv if remove_mean else Conv2d
    return conv_class(
        in_channels,
        out_channels,
        kernel_size,
        stride=stride,
        padding=(kernel_size + 1 - stride) // 2,
        bias=not norm,
        norm=get_norm(norm, out_channels),
        activation=activation,
    )


def upsample_2x(x: torch.Tensor, reference: torch.Tensor, mode: str = "bilinear") -> torch.Tensor:
    """Upsample (N, C, H, W) by 2, then pad or crop it to the spatial size of `reference`, which may be odd."""
    x = F.interpolate(x, scale_factor=2.0, mode=mode).to(x.dtype)  # CUDA autocast returns float32.
    # Exported graphs receive padded images, whose sizes always match.
    if not torch.jit.is_tracing() and x.shape[2:] != reference.shape[2:]:
        padding = (0, reference.shape[3] - x.shape[3], 0, reference.shape[2] - x.shape[2])
        x = F.pad(x, padding, mode="replicate")
    return x
