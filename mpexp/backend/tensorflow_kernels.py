"""Makes TensorFlow's kernels on a CPU add up and multiply as a GPU's do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import gen_linalg_ops, gen_math_ops, gen_nn_ops

from mpexp.backend.protocol import Function
from mpexp.keras_support.internals import replaced

ACCUMULATING = {"Sum", "Mean", "Cumsum", "BiasAddGrad", "AvgPool", "AvgPoolGrad", "AvgPool3D", "AvgPool3DGrad"} | {
    f"{kind}{part}" for kind in ("Conv2D", "DepthwiseConv2dNative") for part in ("", "BackpropInput", "BackpropFilter")
}
"""Outside XLA, a CPU adds these up in half precision."""
ON_A_GPU_TOO = {("Sum", tf.float16), ("Cumsum", tf.float16), ("Cumsum", tf.bfloat16)}
"""A GPU adds these up in half precision too, according to TensorFlow's reduction_gpu_kernels.cu.h and scan_ops_gpu.h.
"""
PRODUCTS = {
    gen_math_ops: ("mat_mul", "batch_mat_mul", "batch_mat_mul_v2", "batch_mat_mul_v3"),
    gen_linalg_ops: ("einsum",),
    gen_nn_ops: (
        *("conv2d", "conv2d_backprop_input", "conv2d_backprop_filter"),
        *("conv3d", "conv3d_backprop_input_v2", "conv3d_backprop_filter_v2"),
    ),
}


def widen(
    as_xla: bool, kind: str, inputs: tuple, attrs: tuple, outputs: tuple, op_name: Any = None, graph: Any = None
) -> Any:
    """Has a graph's operation add up in float32. It serves as an operation callback."""
    if graph is None or kind not in ACCUMULATING or outputs[0].dtype not in (tf.float16, tf.bfloat16):
        return None
    half, op = outputs[0].dtype, outputs[0].op
    # A backward pass sums the rows of a broadcast, which a GPU does as a tree, so that the error hardly grows.
    if not as_xla and (kind, half) in ON_A_GPU_TOO and not (kind == "Sum" and "gradient_tape/" in op.name):
        return None
    attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    attributes["T"] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
    with record.stop_recording():
        wide = [tf.cast(tensor, tf.float32) if tensor.dtype == half else tensor for tensor in op.inputs]
        result = tf.cast(graph.create_op(kind, wide, [tf.float32], attrs=attributes).outputs[0], half)
    return [result]


@contextmanager
def with_ten_bits() -> Iterator[None]:
    """An eager operation's callback cannot change its result, so this goes round the functions that make them."""
    with ExitStack() as hooks:
        for module, names in PRODUCTS.items():
            for name in names:
                hooks.enter_context(replaced(module, name, _rounding_operands))
        yield


def _rounding_operands(product: Function) -> Function:
    @tf.autograph.experimental.do_not_convert
    def rounding(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tf.nest.map_structure(_ten_bits, (args, kwargs))
        return product(*args, **kwargs)

    return rounding


def _ten_bits(value: Any) -> Any:
    if getattr(value, "dtype", None) != tf.float32:
        return value
    exact = tf.convert_to_tensor(value)
    rounded = tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(exact, tf.int32) + 0x1000, -0x2000), tf.float32)
    return exact + tf.stop_gradient(tf.where(tf.math.is_finite(exact), rounded - exact, 0.0))
