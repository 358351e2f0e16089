"""A dilated depthwise convolution that trains quickly on a CPU.

oneDNN has fast kernels for its forward pass but not for its gradients, which would dominate a training step.
"""

from typing import Any

import torch
from detectron2.layers import Conv2d
from torch.nn import functional as F


def _convert_space_to_batch(x: torch.Tensor, dilation: int) -> torch.Tensor:
    """Rearrange (N, C, H, W) into (N * D * D, C, H / D, W / D), on which a convolution of dilation D is dense."""
    height, width = x.shape[2:]
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, -width % dilation, 0, -height % dilation))
    subgrids = padded.unflatten(2, (-1, dilation)).unflatten(1, (-1, dilation)).permute(0, 2, 4, 1, 3, 5)
    return subgrids.flatten(0, 2).permute(0, 3, 1, 2)


class _DilatedDepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, dilation: int) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        return F.conv2d(x, weight, padding=dilation, dilation=dilation, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight = ctx.saved_tensors
        dilation = ctx.dilation
        grad_input = F.conv2d(grad_output, weight.flip(2, 3), padding=dilation, dilation=dilation, groups=len(weight))
        grad_weight = torch.nn.grad.conv2d_weight(
            _convert_space_to_batch(x, dilation),
            weight.shape,
            _convert_space_to_batch(grad_output, dilation),
            padding=1,
            groups=len(weight),
        )
        return grad_input, grad_weight, None


class DilatedDepthwise(Conv2d):
    """A 3x3 depthwise convolution with its norm and activation. The input and the output are (N, C, H, W)."""

    def __init__(self, channels: int, dilation: int, **kwargs: Any) -> None:
        """
        Args:
            kwargs: `norm` and `activation`, as for `detectron2.layers.Conv2d`.
        """
        super().__init__(
            channels, channels, 3, padding=dilation, dilation=dilation, groups=channels, bias=False, **kwargs
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cuda or not self.training:
            return super().forward(x)
        x = _DilatedDepthwiseFunction.apply(x, self.weight.to(x.dtype), self.dilation[0])
        if self.norm is not None:
            x = self.norm(x)
        return self.activation(x)
