"""What every backend must do. It runs on the active one, and CI runs it on each."""

import inspect
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers, ops

from mpexp import backend
from mpexp.backend.protocol import Backend
from mpexp.engine.causes.rerun import Rerunner
from mpexp.errors import MpexpError
from mpexp.keras_support.internals import replaced
from mpexp.keras_support.tensors import to_array
from mpexp.settings import Execution
from mpexp.training.indexed import Schedule
from mpexp.training.states import state_of
from tests.small import users_tensor_float32

ACTIVE = backend.active()
X, Y = np.array([[1, 2], [3, -1], [0, 2], [1, 1]], "float32"), np.array([[1], [0], [2], [-1]], "float32")


def linear(optimizer):
    """Its kernel is all ones, so its loss and gradient are known."""
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def loss_of(rows):
    return np.mean((X[rows].sum(1, keepdims=True) - Y[rows]) ** 2)


def number(tensor):
    return to_array(tensor)


def test_it_has_each_member_of_the_protocol_and_no_other():
    methods = {name: value for name, value in vars(Backend).items() if not name.startswith("_")}
    assert {name for name in dir(ACTIVE) if not name.startswith("_")} == {*methods, *Backend.__annotations__}
    for name, method in methods.items():
        assert list(inspect.signature(getattr(ACTIVE, name)).parameters) == [*inspect.signature(method).parameters][1:]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_training_never_alters_an_array_that_a_variable_was_read_to_or_given(jit_compile):
    model = linear(keras.optimizers.SGD(0.1))
    model.jit_compile = jit_compile
    (kernel,) = model.weights
    array = state_of({"kernel": kernel})["kernel"]
    for _ in range(2):
        model.fit(X, Y, verbose=0)
        assert (array == 1).all() and (kernel.numpy() != 1).all()
        kernel.assign(ACTIVE.shared(array))
        assert (kernel.numpy() == 1).all()


def test_it_describes_itself():
    assert ACTIVE.version[0].isdigit() and "pip install" in ACTIVE.gpu_fix
    assert Execution.EAGER in ACTIVE.executions
    assert set(ACTIVE.executions) <= {Execution.XLA, Execution.GRAPH, Execution.EAGER}
    assert (ACTIVE.first_gpu() is None) == (backend.select_device().kind == "cpu")


def test_on_its_device_float32_keeps_its_digits():
    device = backend.select_device()
    left = np.random.default_rng(0).uniform(1, 2, (64, 64)).astype("float32")
    with ACTIVE.running_on(device.kind) as cautions, ACTIVE.exact_float32():
        product = number(ops.matmul(left, left))
        assert not ACTIVE.uses_tensor_float32()
        assert device.kind == "cpu" or (memory := ACTIVE.take_memory()) is None or memory.peak >= memory.used > 0
    np.testing.assert_allclose(product, left.astype("float64") @ left, rtol=2e-6)
    assert cautions == set() and ACTIVE.uses_tensor_float32()


@pytest.mark.slow
def test_the_code_that_it_gives_turns_tensor_float32_off():
    program = (
        f"import {keras.backend.backend()}, sys; tf = sys.modules.get('tensorflow'); from mpexp.backend import active\n"
        f"print(active().uses_tensor_float32()); {ACTIVE.tensor_float32_off}; print(active().uses_tensor_float32())"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split() == [
        "True",
        "False",
    ]


@pytest.mark.parametrize("wrap", [lambda function: function, ACTIVE.compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("product", ["matmul", "einsum", "conv"])
def test_imitated_tensor_float32_rounds_operands_as_float16_does_forward_and_backward(product, wrap):
    x, kernel, incoming = np.random.default_rng(0).uniform(1, 2, (3, 8, 8)).astype("float32")
    multiply = {
        "matmul": ops.matmul,
        "einsum": partial(ops.einsum, "ab,bc->ac"),
        "conv": lambda x, kernel: ops.conv(x[None], kernel[None], data_format="channels_last")[0],
    }[product]

    def both(*primals):
        def weighted(primals):
            return ops.sum(ops.multiply(result := multiply(*primals), incoming)), result

        result, gradients = ACTIVE.differentiate(weighted, list(primals))
        return result, *gradients

    def expected(narrow):
        a, b, c = (array.astype(narrow).astype("float64") for array in (x, kernel, incoming))
        return a @ b, c @ b.T, a.T @ c

    tensors = list(map(ops.convert_to_tensor, (x, kernel)))
    # A layer inside another enters it again.
    with users_tensor_float32(), ACTIVE.imitated_tensor_float32(), ACTIVE.imitated_tensor_float32():
        imitated = list(map(number, wrap(partial(both))(*tensors)))
    np.testing.assert_allclose(imitated[0], expected("float16")[0], rtol=1e-6)
    # JAX also rounds a gradient on its way out.
    np.testing.assert_allclose(imitated[1:], expected("float16")[1:], rtol=2**-11)
    assert not np.allclose(imitated[1:], expected("float32")[1:], rtol=1e-5)
    with ACTIVE.exact_float32():
        np.testing.assert_allclose(list(map(number, wrap(partial(both))(*tensors))), expected("float32"), rtol=1e-6)


def test_a_protected_tensor_keeps_its_values_and_its_copy():
    protect, tensor = ACTIVE.protector(), ops.ones(2)
    kept = protect(tensor)
    assert protect(tensor) is kept and protect(None) is None
    tensor += 1
    assert (ACTIVE.as_array(kept).tolist(), ACTIVE.as_array(protect(tensor)).tolist()) == ([1, 1], [2, 2])


def test_its_own_stream_can_be_restarted_and_restored():
    def draw():
        return number(
            keras.random.dropout(ops.ones(64), 0.5, seed=keras.random.SeedGenerator(None if state is not None else 1))
        ).tolist()

    ACTIVE.reseed(3)
    state = ACTIVE.stream_state()
    first = draw()
    ACTIVE.restore_stream(state)
    assert draw() == first
    assert (draw() == first) == (state is None)
    ACTIVE.reseed(3)
    assert draw() == first


@pytest.mark.parametrize("seed", [7, None])
def test_tensorflows_seed_and_its_stream_are_preserved(seed):
    tf = pytest.importorskip("tensorflow")

    def draws(between):
        tf.random.set_seed(seed)
        first = float(tf.random.uniform(()))
        between()
        return first, float(tf.random.uniform(()))

    def reseed():
        with backend.preserved_seeds():
            keras.utils.set_random_seed(7)
            tf.random.uniform(()), tf.random.uniform(())

    if seed is None:
        assert draws(reseed)[1] != draws(reseed)[1]
    else:
        assert draws(reseed) == draws(lambda: None)


def test_float64_is_float64_when_allowed():
    has_it = keras.backend.backend() == "tensorflow" or hasattr(keras.config, "x64_mode")
    with nullcontext() if has_it else pytest.raises(MpexpError, match="only on TensorFlow"), ACTIVE.allow_float64():
        assert float(ops.convert_to_tensor(np.float64(1), "float64") + 1e-12) > 1


def test_gradients_are_dense_and_zero_where_unconnected():
    def function(primals):
        rows = ops.take(primals[0], [2, 2, 0], axis=0)
        return ops.sum(rows**2), rows

    rows, gradients = ACTIVE.differentiate(function, [ops.convert_to_tensor(X), ops.ones(3)])
    np.testing.assert_array_equal(number(rows), X[[2, 2, 0]])
    np.testing.assert_array_equal(number(ACTIVE.as_tensor(gradients[0])), 2 * X * [[1], [0], [2], [0]])
    np.testing.assert_array_equal(number(gradients[1]), np.zeros(3))


@pytest.mark.parametrize("wrap", ["compiled", "unfused"])
def test_a_function_is_traced_where_there_is_a_compiler_and_gives_a_concrete_result(wrap):
    seen = []

    def double(x):
        seen.append(ACTIVE.is_concrete(x))
        return 2 * x

    result = getattr(ACTIVE, wrap)(double)(ops.convert_to_tensor(X))
    assert (set(seen), ACTIVE.is_concrete(result)) == ({Execution.XLA not in ACTIVE.executions}, True)
    np.testing.assert_array_equal(number(result), 2 * X)


def test_unfused_rounds_after_each_operation_yet_adds_up_in_float32():
    small, big = (ops.convert_to_tensor(value, "bfloat16") for value in (0.5, 256.0))
    assert number(ACTIVE.unfused(lambda a, b: (a + b) - b)(small, big)) == 0
    # On a GPU, PyTorch's cumsum does add up in half precision, and an audit is to see that.
    with ACTIVE.running_on("cpu"):
        terms, running = ops.ones((4096, 2), "bfloat16"), partial(ops.cumsum, axis=0)
        assert number(ACTIVE.unfused(running)(terms))[-1, 0] == pytest.approx(4096, rel=0.01)
        assert ACTIVE.accumulates_in_half or number(running(terms))[-1, 0] == pytest.approx(4096, rel=0.01)


@pytest.mark.parametrize("execution", ACTIVE.executions)
def test_mapped_stacks_the_results_of_each_row(execution):
    sums, products = ACTIVE.mapped(lambda x, y: [ops.sum(x), x * y], execution)(X, Y)
    np.testing.assert_array_equal(number(sums), X.sum(1))
    np.testing.assert_array_equal(number(products), X * Y)


def test_a_trace_gives_values_lines_and_labels_and_runs_again_in_float32():
    x = ops.convert_to_tensor([1.0, 12.0], "float16")

    def function():
        with ACTIVE.labelled("block/gate"):
            raised = ops.exp(x)
        return [ops.log(raised)]

    trace = ACTIVE.trace(function, [(x, "its input")])
    (found,) = [operation for operation in trace.operations if operation.name == "exp"]
    assert (found.site.source, found.site.layer) == (f"{__file__}:{function.__code__.co_firstlineno + 2}", "block/gate")
    given, raised = trace.values[found.inputs[0]], trace.values[found.outputs[0]]
    assert (trace.names[found.inputs[0]], given.tolist(), raised[1], raised.dtype) == (
        "its input",
        [1, 12],
        np.inf,
        "float16",
    )
    np.testing.assert_allclose(Rerunner(trace).run(())[trace.results[0]], [1, 12], rtol=1e-6)


def test_a_trace_follows_a_backward_pass():
    x = ops.convert_to_tensor([1e-3], "float16")

    def gradient():
        return ACTIVE.differentiate(lambda primals: (ops.sum(ops.square(primals[0]) * 2.0**-16), None), [x])[1]

    trace = ACTIVE.trace(gradient)
    assert float(trace.values[trace.results[0]][0]) != pytest.approx(2e-3 * 2**-16, rel=0.1)
    assert Rerunner(trace).run(())[trace.results[0]][0] == pytest.approx(2e-3 * 2**-16, rel=0.01)
    assert any(operation.site.backward for operation in trace.operations)


def test_eager_code_can_draw_what_a_compiled_step_draws():
    def draw(seeds):
        return keras.random.uniform((4,), seed=seeds), keras.random.dropout(ops.ones(64), 0.5, (64,), seeds)

    expected = ACTIVE.compiled(partial(draw, keras.random.SeedGenerator(1)))()
    with ACTIVE.drawing_as(ACTIVE.executions[0]):
        found = draw(keras.random.SeedGenerator(1))
    np.testing.assert_equal(list(map(number, found)), list(map(number, expected)))


def test_an_ordinary_error_is_no_missing_kernel():
    with pytest.raises(Exception) as caught:
        ops.matmul(ops.ones((2, 3)), ops.ones((2, 3)))
    assert not ACTIVE.lacks_kernel(caught.value)


def test_fed_batches_log_their_own_loss():
    model, losses = linear(keras.optimizers.SGD(0.0)), []
    halves = slice(0, 2), slice(2, 4)
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: losses.append(float(logs["loss"])))
    with replaced(model, "train_step", partial(ACTIVE.fresh_logs, model)):
        data = ACTIVE.feed(model, Schedule([(X[rows], Y[rows]) for rows in halves], 2))
        model.fit(data, shuffle=False, verbose=0, callbacks=[record])
    assert losses == pytest.approx([loss_of(rows) for rows in halves])


def test_an_eager_step_gives_its_logs():
    logs, _ = ACTIVE.eager_train_step(linear("sgd"), (ops.convert_to_tensor(X), ops.convert_to_tensor(Y)))
    assert float(logs["loss"]) == pytest.approx(loss_of(slice(None)))


@pytest.mark.parametrize(
    "options", [{}, {"use_ema": True, "gradient_accumulation_steps": 2}], ids=["plain", "averaged"]
)
def test_a_step_that_is_quick_to_compile_skips_and_updates_as_the_models_own_does(options):
    def trained(wrap):
        inner = keras.optimizers.Adam(0.1, **options)
        model = linear(keras.optimizers.LossScaleOptimizer(inner, initial_scale=2.0**127, dynamic_growth_steps=2))
        model.jit_compile = "xla" in ACTIVE.executions
        with replaced(model, "train_step", partial(wrap, model)):
            model.fit(X, Y, batch_size=2, epochs=16, shuffle=False, verbose=0)
        assert 0 < int(inner._iterations.numpy()) < 32
        return np.concatenate([one.numpy().ravel() for one in (*model.weights, *model.optimizer.variables)])

    np.testing.assert_allclose(trained(ACTIVE.quick_to_compile), trained(lambda model, step: step), rtol=1e-6)


@pytest.mark.parametrize("scale", [1024.0, 2.0**127])
def test_the_tap_reads_unscaled_norms_and_skips(scale):
    model = linear(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=scale))
    tap = ACTIVE.tap_gradients(model)
    model.make_train_function(force=True)
    tap.attach()
    model.fit(X, Y, batch_size=4, verbose=0)
    step, overflows = tap.read(), scale > 1024
    tap.close()
    norm = np.inf if overflows else np.linalg.norm(2 * X.T @ (X.sum(1, keepdims=True) - Y) / 4)
    assert np.nan_to_num(step.norms, nan=np.inf, posinf=np.inf) == pytest.approx([norm])
    assert (step.loss_scale, step.skipped, tap.updates) == (scale, overflows, {(0,)})


@pytest.mark.parametrize(
    ("layer", "shape", "count"),
    [
        (lambda: keras.layers.Dense(5), (2, 3, 4), 2 * 3 * 4 * 5),
        (lambda: keras.layers.EinsumDense("abc,cde->abde", (3, 2, 5)), (2, 3, 4), 2 * 3 * 4 * 2 * 5),
        (lambda: keras.layers.Conv2D(5, 3), (2, 6, 6, 4), 2 * 4 * 4 * 5 * 9 * 4),
        (lambda: keras.layers.DepthwiseConv2D(3), (2, 6, 6, 4), 2 * 4 * 4 * 4 * 9),
        (lambda: keras.layers.Conv2DTranspose(5, 2, strides=2), (2, 6, 6, 4), 2 * 6 * 6 * 4 * 4 * 5),
        (lambda: keras.layers.SimpleRNN(5), (2, 3, 4), 2 * 3 * (4 + 5) * 5),
    ],
)
def test_multiply_adds_are_counted_by_dtype(layer, shape, count):
    layer, x = layer(), keras.ops.ones(shape)
    layer(x)
    counted = backend.active().multiply_adds(lambda: layer(x))
    assert set(counted) == {"float32"}
    # TensorFlow runs one step of a recurrent cell in advance, for its shapes.
    assert counted["float32"] in (count, count * 4 // 3 if isinstance(layer, keras.layers.RNN) else count)
