"""Sparse 3D convolutions over stacked cells. Features are `(1 + rows, channels)`, and row 0 is all zeros."""

from mpexp.models.spconv.blocks import SpConv3DDecodingLayer, SpConv3DEncodingLayer
from mpexp.models.spconv.convolutions import (
    DownsamplingSpConv3DLayer,
    SubmanifoldSpConv3DLayer,
    UpsamplingSpConv3DLayer,
)
from mpexp.models.spconv.dense import DenseWithGroundRow
from mpexp.models.spconv.labelling import label_tile
from mpexp.models.spconv.loss import CellCrossEntropy
from mpexp.models.spconv.normalization import MaskedBatchNormalization

__all__ = [
    "CellCrossEntropy",
    "DenseWithGroundRow",
    "DownsamplingSpConv3DLayer",
    "MaskedBatchNormalization",
    "SpConv3DDecodingLayer",
    "SpConv3DEncodingLayer",
    "SubmanifoldSpConv3DLayer",
    "UpsamplingSpConv3DLayer",
    "label_tile",
]
