import torch

from coal_d2.modeling.backbone.depthwise import DilatedDepthwise


def test_custom_gradients_match_autograd():
    layer = DilatedDepthwise(4, 3, activation=torch.tanh).double()
    x = torch.randn(2, 4, 10, 14, dtype=torch.float64, requires_grad=True)
    actual = torch.autograd.grad(layer.train()(x).square().sum(), [x, layer.weight])
    # In eval mode, the layer uses torch's own convolution.
    expected = torch.autograd.grad(layer.eval()(x).square().sum(), [x, layer.weight])
    torch.testing.assert_close(actual, expected)
