"""The operators that can be calibrated. Each has a file of the same name in conf/operator/."""

from mpexp.calibration.operators import custom, elementwise, linear, normalization, recurrent, sparse
from mpexp.calibration.operators.operator import Operator

OPERATORS: dict[str, type[Operator]] = {
    "batch_norm": normalization.BatchNorm,
    "masked_batch_norm": normalization.MaskedBatchNorm,
    "layer_norm": normalization.LayerNorm,
    "dense": linear.Dense,
    "conv": linear.Conv,
    "max_pool": linear.MaxPool,
    "average_pool": linear.AveragePool,
    "softmax": elementwise.Softmax,
    "relu": elementwise.Relu,
    "sigmoid": elementwise.Sigmoid,
    "tanh": elementwise.Tanh,
    "abs": elementwise.Abs,
    "sqrt": elementwise.Sqrt,
    "square": elementwise.Square,
    "add": elementwise.Add,
    "concatenate": elementwise.Concatenate,
    "gru": recurrent.Gru,
    "lstm": recurrent.Lstm,
    "submanifold_conv": sparse.SubmanifoldConv,
    "downsampling_conv": sparse.DownsamplingConv,
    "upsampling_conv": sparse.UpsamplingConv,
    "custom": custom.Custom,
}
