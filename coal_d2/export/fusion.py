"""Exact rewrites that reduce a trained network's inference cost."""

import torch
from detectron2.layers import Conv2d
from torch import nn

from coal_d2.modeling import HRFPN, MFCCM, MFCCMBlock, MultiscaleMaskHead

_DECONV_STRIDE = 2


def fuse_layers(network: nn.Module) -> None:
    """Rewrite `network` in place. It must be in eval mode and require no gradients."""
    for module in list(network.modules()):
        if isinstance(module, Conv2d) and type(module.norm) is nn.BatchNorm2d:
            _fold_batch_norm(module, module.norm)
            module.norm = None
        if isinstance(module, HRFPN):
            _fold_neck_norms(module)
            if isinstance(module.bottom_up, MFCCM):
                _fold_final_shuffles(module.bottom_up, module)
        if isinstance(module, MultiscaleMaskHead):
            _replace_deconv_with_pixel_shuffle(module)


def _fold_batch_norm(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )


def _fold_neck_norms(neck: HRFPN) -> None:
    """Fold the norm that follows a sum of paths: its scale into every path, and its shift into the first."""
    for level, paths in neck.paths.items():
        norm = neck.refine[level][0]
        if type(norm) is not nn.BatchNorm2d:
            continue
        for path in paths:
            _fold_batch_norm(path, norm)
        for path in paths[1:]:
            path.bias = None
        neck.refine[level][0] = nn.Identity()


def _replace_deconv_with_pixel_shuffle(head: MultiscaleMaskHead) -> None:
    """Keep each cell's 2x2 output pixels as channels until only the logits remain, since deconvolutions are slow."""
    deconv = head.deconv
    predictor = head.predictor
    subpixel_count = _DECONV_STRIDE**2

    expansion = nn.Conv2d(deconv.in_channels, subpixel_count * deconv.out_channels, 1)
    expansion.weight.data = deconv.weight.flatten(1).T[:, :, None, None].contiguous()
    expansion.bias.data = deconv.bias.repeat_interleave(subpixel_count)

    subpixel_predictor = nn.Conv2d(expansion.out_channels, subpixel_count * predictor.out_channels, 1)
    weight = torch.kron(predictor.weight.flatten(1).contiguous(), torch.eye(subpixel_count))
    subpixel_predictor.weight.data = weight[:, :, None, None]
    subpixel_predictor.bias.data = predictor.bias.repeat_interleave(subpixel_count)

    head.deconv = expansion
    head.predictor = nn.Sequential(subpixel_predictor, nn.PixelShuffle(_DECONV_STRIDE))
    head.requires_grad_(False)


def _fold_final_shuffles(backbone: MFCCM, neck: HRFPN) -> None:
    """Remove each stage's last channel shuffle by permuting the input channels of the convolutions that follow it."""
    for index, (name, stage) in enumerate(zip(backbone.output_shape(), backbone.stages)):
        block = stage[-1]
        # A subclass may do anything after its shuffle, and a stage of depth 0 ends in its downsampling layer.
        if type(block) is not MFCCMBlock:
            continue
        block.shuffle = False
        permutation = torch.arange(block.width * len(block.units)).view(block.width, -1).T.flatten()
        consumers = []
        if index + 1 < len(backbone.stages):
            consumers.append(backbone.stages[index + 1][0])
        if name in neck.in_features:
            consumers += [paths[neck.in_features.index(name)] for paths in neck.paths.values()]
        for conv in consumers:
            conv.weight.data = conv.weight[:, permutation]
