"""The PyTorch backend. It runs eagerly, and its tensors change in place."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import keras
import numpy as np
import torch
from keras import ops
from torch.utils.flop_counter import flop_registry

from mpexp.backend import torch_trace, tracing
from mpexp.backend.probes import Probes
from mpexp.backend.protocol import MOVES, Around, Backend, Function, Gpu, GradientTap, Memory, Stepper
from mpexp.backend.torch_taps import ListStepper, OptimizerTap, Primitives, array_of, name_of, probed
from mpexp.engine.causes.trace import Trace
from mpexp.errors import MpexpError
from mpexp.formats.floats import format_of, is_narrow
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import dtype_of, keep_mask
from mpexp.parts.sources import stack_lines, telling_line
from mpexp.settings import Execution

PRECISIONS = {
    "matmul": torch.backends.cuda.matmul,
    "conv2d": torch.backends.cudnn.conv,
    "rnn": torch.backends.cudnn.rnn,
}
"""What holds the setting of TensorFloat-32, for each kind of product."""
ON_THE_CPU = (torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn)
"""The same settings can let a CPU multiply float32 in bfloat16."""


class TorchBackend:
    version: str = str(torch.__version__)
    executions: tuple[Execution, ...] = (Execution.EAGER,)
    gpu_fix = 'Uninstall a CPU build of PyTorch, then pip install ".[torch-gpu]", and check CUDA_VISIBLE_DEVICES.'
    tensor_float32_off = (
        "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False; "
        'torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = "ieee"'
    )
    accumulates_in_half = False
    analyses_freely = False
    splits_evenly = False
    is_stateless = False

    def spare_memory(self) -> None:
        """Does nothing, since PyTorch takes memory only as it needs it."""

    def other_accelerator(self) -> str | None:
        kind = internals.default_torch_device().partition(":")[0]
        return None if kind in ("cpu", "cuda") else kind

    def first_gpu(self) -> Gpu | None:
        if not torch.cuda.is_available():
            return None
        # ROCm reports a capability too, which says nothing of tensor cores.
        capability = None if torch.version.hip else torch.cuda.get_device_capability(_card())
        return torch.cuda.get_device_name(_card()), capability

    @contextmanager
    def running_on(self, kind: str) -> Iterator[set[str]]:
        with (
            keras.device(f"cuda:{_card()}" if kind == "gpu" else "cpu"),
            torch.cuda.device(_card()) if kind == "gpu" else nullcontext(),
            internals.replaced(keras.layers.TorchModuleWrapper, "call", _following_scopes),
            internals.replaced(torch.nn.functional, "binary_cross_entropy", _passing_nan),
            _noting_long_sums() if kind == "cpu" else nullcontext(set[str]()) as cautions,
        ):
            yield cautions

    def uses_tensor_float32(self) -> bool:
        return any(owner.fp32_precision == "tf32" for owner in PRECISIONS.values())

    @contextmanager
    def exact_float32(self) -> Iterator[None]:
        # PyTorch raises if its older flags disagree with `fp32_precision`, and these set both.
        flags = {"matmul": torch.backends.cuda.matmul, "conv2d": torch.backends.cudnn}
        loose = [owner for kind, owner in flags.items() if PRECISIONS[kind].fp32_precision == "tf32"]
        before = [(owner, owner.fp32_precision) for owner in (*PRECISIONS.values(), *ON_THE_CPU)]
        for owner in loose:
            owner.allow_tf32 = False
        # The older flags leave a product to a wider setting, such as `torch.backends.fp32_precision`.
        for owner, _ in before:
            owner.fp32_precision = "ieee"
        try:
            yield
        finally:
            for owner in loose:
                owner.allow_tf32 = True
            for owner, precision in before:
                owner.fp32_precision = precision

    def imitated_tensor_float32(self) -> AbstractContextManager[Any]:
        kinds = {kind for kind, owner in PRECISIONS.items() if owner.fp32_precision == "tf32"}

        def run(primitive: Any, args: tuple, kwargs: dict) -> Any:
            if name_of(primitive).replace("convolutionbackward", "conv2d") in kinds:
                args = tuple(_ten_bits(one) if getattr(one, "ndim", 0) > 1 else one for one in args)  # Not a bias.
            return primitive(*args, **kwargs)

        return Primitives(run)

    def preserved_seed(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng(devices=_gpus())

    def reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed(seed)

    def stream_state(self) -> np.ndarray:
        """Gives the state of the CPU's random stream, and then the GPU's."""
        return torch.cat([torch.get_rng_state(), *[torch.cuda.get_rng_state() for _ in _gpus()]]).numpy()

    def restore_stream(self, state: np.ndarray) -> None:
        size = len(torch.get_rng_state())
        torch.set_rng_state(torch.tensor(state[:size]))
        if _gpus() and len(state) > size:
            torch.cuda.set_rng_state(torch.tensor(state[size:]))

    def take_memory(self) -> Memory | None:
        _start_libraries(keras.ops.zeros(()).device)
        memory = Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        return memory

    def allow_float64(self) -> AbstractContextManager[None]:
        return internals.explicit_float64()

    def inside_functions(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_concrete(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and not tensor.is_meta

    def as_tensor(self, value: Any) -> Any:
        return value.to_dense() if value.is_sparse else value

    def as_array(self, tensor: Any) -> np.ndarray:
        return array_of(tensor)

    def shared(self, array: np.ndarray) -> Any:
        return ops.convert_to_tensor(array.copy(), array.dtype.name)

    def protector(self) -> Function:
        copies: dict[tuple[int, int, bool], tuple[Any, Any]] = {}

        def protect(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            key = (id(leaf), leaf._version, internals.get_mask(leaf) is None)
            if key not in copies:
                copies[key] = leaf, keep_mask(leaf, leaf.clone())  # Holding the original keeps its id taken.
            return copies[key][1]

        return protect

    def keeper(self) -> Function:
        return self.protector()

    def tapped(self, tensor: Any, note: Callable[[Any], None]) -> Any:
        copy = tensor.clone()
        if copy.requires_grad:
            copy.register_hook(lambda gradient: note(self.as_tensor(gradient).detach()))
        return copy

    @contextmanager
    def noting_objectives(self, describe: Function) -> Iterator[list[Any]]:
        objectives: list[Any] = []

        def wrap(differentiate: Function) -> Function:
            def noting(*args: Any, **kwargs: Any) -> Any:
                targets = keras.tree.flatten(args[0] if args else kwargs.get("outputs", kwargs.get("tensors")))
                objectives.extend(describe(one).detach() for one in targets if one.ndim == 0)
                return differentiate(*args, **kwargs)

            return noting

        with internals.replaced(torch.autograd, "backward", wrap), internals.replaced(torch.autograd, "grad", wrap):
            yield objectives

    def narrow_operations(self, function: Callable[[], Any]) -> list[tuple[str, str | None]]:
        found, callers = [], set(stack_lines())

        def note(primitive: Any, args: tuple, kwargs: dict) -> Any:
            outputs = primitive(*args, **kwargs)
            first = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
            only_moves = primitive.is_view or any(move in name_of(primitive) for move in MOVES)
            if isinstance(first, torch.Tensor) and is_narrow(first.dtype) and not only_moves:
                found.append((str(first.dtype).removeprefix("torch."), telling_line(stack_lines(), callers)))
            return outputs

        with Primitives(note):
            function()
        return found

    @contextmanager
    def widened(self) -> Iterator[None]:
        with (
            internals.replaced(torch.autocast, "__enter__", lambda _: lambda scope: scope),
            internals.replaced(torch.autocast, "__exit__", lambda _: lambda scope, *error: False),
            _WideCasts(),
        ):
            yield

    def differentiate(self, function: Callable[[list], tuple], primals: list) -> tuple[Any, list]:
        primals = [primal.detach().requires_grad_() for primal in primals]
        with torch.enable_grad():
            scalar, extra = function(primals)
        if not primals or not getattr(scalar, "requires_grad", False):
            return extra, list(map(torch.zeros_like, primals))
        # A layer may read a tensor of an earlier pass, whose graph a later replay needs again.
        return extra, list(
            map(self.as_tensor, torch.autograd.grad(scalar, primals, None, True, materialize_grads=True))
        )

    def trace(self, function: Callable[[], list[Any]], named: Sequence[tuple[Any, str]] = ()) -> Trace:
        return torch_trace.trace(function, named)

    def labelled(self, label: str) -> AbstractContextManager[Any]:
        return tracing.labelled(label)

    def drawing_as(self, execution: Execution) -> AbstractContextManager[None]:
        """Does nothing, because there is one mode."""
        return nullcontext()

    def restart_streams(self, seed: int) -> None:
        self.reseed(seed)

    def multiply_adds(self, function: Callable[[], Any]) -> Counter[str]:
        counts: Counter[str] = Counter()

        def note(primitive: Any, args: tuple, kwargs: dict) -> Any:
            outputs = primitive(*args, **kwargs)
            count = _multiply_adds(primitive, args, kwargs, outputs)
            if count:
                counts[dtype_of(args[0])] += count
            return outputs

        # On "cpu" alone, Keras widens the operands of a float16 product, which rounds alike.
        with Primitives(note), keras.device("cpu:0") if internals.torch_device() == "cpu" else nullcontext():
            function()
        return counts

    def compiled_memory(self, model: keras.Model, train_step: Function, batch: tuple) -> int | None:
        """Gives None, because nothing is compiled."""
        return None

    def lacks_kernel(self, error: BaseException) -> bool:
        """Gives False, because there is no other way to run."""
        return False

    def compiled(self, function: Function) -> Function:
        return function

    def unfused(self, function: Function, sums_as_xla: bool = True) -> Function:
        return function

    def mapped(self, function: Callable[..., list], execution: Execution) -> Callable[..., list]:
        def loop(*arrays: np.ndarray) -> list:
            rows = [function(*row) for row in zip(*map(self.shared, arrays), strict=True)]
            return [self.as_array(torch.stack(results)) for results in zip(*rows, strict=True)]

        return loop

    def feed(self, model: keras.Model, batches: keras.utils.PyDataset) -> Any:
        # A layer may change its input in place.
        return internals.DirectFeed(batches, lambda array: ops.convert_to_tensor(array).clone())

    def fresh_logs(self, model: keras.Model, train_step: Function) -> Function:
        def step(data: Any) -> Any:
            model.reset_metrics()
            return train_step(data)

        return step

    def quick_to_compile(self, model: keras.Model, train_step: Function) -> Function:
        return train_step

    def eager_train_step(self, model: keras.Model, batch: tuple) -> tuple[dict[str, Any], list[Any]]:
        return model.train_step(batch), [variable.value for variable in model.non_trainable_variables]

    def eager_test_step(self, model: keras.Model, batch: tuple) -> dict[str, Any]:
        return model.test_step(batch)

    def eager_predict_step(self, model: keras.Model, data: Any) -> Any:
        return model.predict_step(data)

    def tap_gradients(self, model: keras.Model, tiny: float | None = None) -> GradientTap:
        return OptimizerTap(model, tiny)

    def probed(self, model: keras.Model, train_step: Function, probes: Probes) -> Function:
        return probed(train_step, probes)

    def step_by_step(self, model: keras.Model, make: Callable[[], None], around: Around) -> Stepper:
        return ListStepper(model, make, around)

    def on_every_device(self, kind: str) -> AbstractContextManager[int]:
        if kind == "gpu" and torch.cuda.device_count() > 1:
            raise MpexpError("train.distribute needs backend=tensorflow or jax: PyTorch takes a process for each GPU.")
        return nullcontext(1)

    def on_one_device(self) -> AbstractContextManager[None]:
        return internals.without_distribution()


BACKEND: Backend = TorchBackend()


class _WideCasts(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        def wide(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and is_narrow(value) else value

        if func in (torch.Tensor.half, torch.Tensor.bfloat16):
            func = torch.Tensor.float
        return func(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})


def _card() -> int:
    chosen = torch.device(internals.default_torch_device())
    return chosen.index if chosen.type == "cuda" and chosen.index is not None else torch.cuda.current_device()


@cache
def _start_libraries(device: torch.device) -> None:
    """cuBLAS keeps a workspace from its first product in each thread, which would count against the first model."""
    with torch.enable_grad():
        square = torch.ones((8, 8), device=device, requires_grad=True)
        torch.addmm(square[0], square, square).sum().backward()


def _gpus() -> list[int]:
    return [_card()] if torch.cuda.is_available() else []


def _following_scopes(call: Function) -> Function:
    """A wrapped module reads its own tensors, and so would neither see a replay's weights nor spare its buffers."""

    def in_scope(layer: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if not internals.in_stateless_scope():
            return call(layer, *args, training=training, **kwargs)
        given = internals.scoped_values(layer)
        weights = {name: given[id(weight)] for name, weight in layer.module.named_parameters()}
        buffers = {name: buffer.clone() for name, buffer in layer.module.named_buffers()}
        layer.train(training is not False)
        return torch.func.functional_call(layer.module, weights | buffers, args, kwargs)

    return in_scope


def _passing_nan(loss: Function) -> Function:
    """Wraps a loss of PyTorch's so that it passes a NaN on.

    The loss itself raises on a NaN, and on a GPU ends the process, which would hide the layer that made the NaN.
    """

    def tolerant(shares: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return loss(shares.nan_to_num(0.5), *args, **kwargs) + (shares * 0).sum()

    return tolerant


@contextmanager
def _noting_long_sums() -> Iterator[set[str]]:
    """Collects a caution for each running sum that would stall on a GPU, although it does not on a CPU."""
    cautions: set[str] = set()

    def wrap(cumsum: Function) -> Function:
        def noting(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            sums = cumsum(input, *args, **kwargs)
            axis = args[0] if args else kwargs["dim" if "dim" in kwargs else "axis"]
            # On a CPU, Keras asks for float32 sums of float16.
            dtype = dtype_of(input if input.dtype == torch.float16 else sums)
            if is_narrow(dtype) and _is_added_in_turn(sums, axis) and sums.shape[axis] * format_of(dtype).roundoff > 1:
                cautions.add(
                    f"A cumsum adds up {sums.shape[axis]:,} terms in {dtype}. This CPU adds in float32, but on a GPU "
                    f"PyTorch adds them one by one in {dtype}, where the sum stops growing. "
                    'Audit on the GPU, or give that layer dtype="float32".'
                )
            return sums

        return noting

    with internals.replaced(torch, "cumsum", wrap), internals.replaced(torch.Tensor, "cumsum", wrap):
        yield cautions


def _is_added_in_turn(sums: torch.Tensor, axis: int) -> bool:
    """Along the last axis, or the only one, a GPU adds in pairs, which hardly loses."""
    return sums.ndim > 1 and axis % sums.ndim != sums.ndim - 1 and sums.numel() > sums.shape[axis]


def _ten_bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    return torch.where(tensor.isfinite(), ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32), tensor)


def _multiply_adds(primitive: Any, args: tuple, kwargs: dict, outputs: Any) -> int:
    formula = flop_registry.get(primitive.overloadpacket)
    if formula:
        return formula(*args, **kwargs, out_val=outputs) // 2
    if name_of(primitive) == "scaleddotproductflashattentionforcpu":
        query, key, value = args[:3]
        return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if name_of(primitive) in ("cudnnrnn", "mkldnnrnnlayer"):  # A torch.nn.LSTM multiplies each step by each matrix.
        weights = args[1] if isinstance(args[1], list) else args[1:3]
        return math.prod(args[0].shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)
    return 0
