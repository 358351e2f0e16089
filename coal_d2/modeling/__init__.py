"""The two papers' components. Importing this package registers them all with Detectron2."""

from coal_d2.modeling import baselines
from coal_d2.modeling.backbone.dirunet import DIRBlock, DIRUNet
from coal_d2.modeling.backbone.hrfpn import HRFPN, StackedResidualPooling
from coal_d2.modeling.backbone.mfccm import MFCCM, MFCCM_BLOCK_REGISTRY, MFCCMBlock
from coal_d2.modeling.classifier import LumpClassifier
from coal_d2.modeling.config import add_coal_config
from coal_d2.modeling.meta_arch.rcnn import CoalRCNN
from coal_d2.modeling.meta_arch.semantic import CoalSemanticSegmentor, CoalSemSegHead
from coal_d2.modeling.proposal_generator import CoalRPN
from coal_d2.modeling.roi_heads.mask_head import MultiscaleMaskHead
from coal_d2.modeling.roi_heads.roi_heads import CoalROIHeads

__all__ = [
    "HRFPN",
    "MFCCM",
    "MFCCM_BLOCK_REGISTRY",
    "CoalRCNN",
    "CoalROIHeads",
    "CoalRPN",
    "CoalSemSegHead",
    "CoalSemanticSegmentor",
    "DIRBlock",
    "DIRUNet",
    "LumpClassifier",
    "MFCCMBlock",
    "MultiscaleMaskHead",
    "StackedResidualPooling",
    "add_coal_config",
    "baselines",
]
