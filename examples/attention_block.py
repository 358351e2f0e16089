"""An MFCCM block with squeeze-and-excitation attention (Hu et al., 2018).

Importing this module registers the block. Select it with `MODEL.MFCCM.BLOCK SqueezeExcitationBlock`, or with
`MFCCM(block_class=SqueezeExcitationBlock)` in a LazyConfig.
"""

import torch
from torch import nn

from coal_d2.modeling import MFCCM_BLOCK_REGISTRY, MFCCMBlock

REDUCTION_RATIO = 8


@MFCCM_BLOCK_REGISTRY.register()
class SqueezeExcitationBlock(MFCCMBlock):
    """Scales each output channel of an MFCCM block by a gate in (0, 2), computed from the channel means.

    As a subclass, it keeps the plain block's parameter names, so pretrained weights load. The gate starts at
    exactly 1, so those weights initially produce the same outputs.
    """

    def __init__(self, channels: int, branches: int = 2, norm: str = "BN") -> None:
        super().__init__(channels, branches, norm)
        hidden_channels = max(channels // REDUCTION_RATIO, 1)
        self.squeeze = nn.Conv2d(channels, hidden_channels, 1)
        self.excite = nn.Conv2d(hidden_channels, channels, 1)
        nn.init.zeros_(self.excite.weight)
        nn.init.zeros_(self.excite.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = super().forward(x)
        channel_means = x.mean((2, 3), keepdim=True)
        gate = 2 * self.excite(self.squeeze(channel_means).relu()).sigmoid()
        return x * gate
