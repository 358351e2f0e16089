"""The paper's three components in a LazyConfig file.

python tools/train_net.py --config-file examples/lazy_config.py --data DIR train.output_dir=run train.max_iter=5000
"""

from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec

from coal_d2.modeling import HRFPN, MFCCM, MultiscaleMaskHead

model = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
model.pixel_std = [58.0, 58.0, 58.0]
model.backbone = L(HRFPN)(bottom_up=L(MFCCM)(), out_channels=256)
model.roi_heads.mask_head = L(MultiscaleMaskHead)(input_shape=L(ShapeSpec)(channels=256), num_classes=2)

dataloader = model_zoo.get_config("common/data/coco.py").dataloader
dataloader.train.total_batch_size = 4
dataloader.train.num_workers = dataloader.test.num_workers = 0
dataloader.train.mapper.augmentations[0].short_edge_length = [480]
dataloader.test.mapper.augmentations[0].short_edge_length = 480

optimizer = model_zoo.get_config("common/optim.py").SGD
optimizer.lr = 0.004
