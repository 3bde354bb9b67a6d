"""Operations between layers, and layers that depend on more than their arguments."""

import keras
import pytest
from keras import layers, ops

import mpexp
from tests.small import blamed, compiled, data, line_of, stack

pytestmark = pytest.mark.slow


def overflows(x):
    energy = ops.sum(ops.square(300 * x), axis=-1, keepdims=True)
    return 300 * x * ops.rsqrt(energy)


def overflows_backwards(x):
    raised = 1 + ops.exp(9 * x)
    return ops.tanh(ops.log(raised))


def functional(between):
    rows = keras.Input((6,))
    hidden = between(layers.Dense(8, name="hidden")(rows))
    return compiled(keras.Model(rows, layers.Dense(3, dtype="float32", name="head")(hidden), name="model"))


def subclassed(between):
    class Net(keras.Model):
        def __init__(self):
            super().__init__(name="model")
            self.hidden, self.head = layers.Dense(8, name="hidden"), layers.Dense(3, dtype="float32", name="head")

        def call(self, x):
            return self.head(between(self.hidden(x)))

    return compiled(Net())


@pytest.mark.parametrize("kind", [functional, subclassed])
@pytest.mark.parametrize(
    ("between", "source"),
    [(overflows, line_of("energy = ops.sum", __file__)), (overflows_backwards, line_of("raised = 1", __file__))],
    ids=["forward", "backward"],
)
def test_a_bare_operation_is_named_by_its_line(kind, between, source):
    report = mpexp.audit(lambda: kind(between), data(), epochs=1, execution="graph")
    assert blamed(report) == [("model", "overflow")]
    assert report.culprits[0].source == source


class Push(layers.Layer):
    def __init__(self, shared):
        super().__init__(name="push")
        self.push = shared.append

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.push(x)
        return x / 2


class Pop(Push):
    def __init__(self, shared, finish):
        layers.Layer.__init__(self, name="pop")
        self.pop, self.finish = shared.pop, finish

    def call(self, x):
        return self.finish(x + self.pop())


@pytest.mark.parametrize(("finish", "culprits"), [(ops.tanh, []), (overflows, [("pop", "overflow")])])
def test_a_layer_that_cannot_run_alone_is_measured_in_its_place(finish, culprits):
    def build():
        shared = []
        return stack(Push(shared), layers.Dense(8), Pop(shared, finish))

    report = mpexp.audit(build, data(), epochs=1, execution="graph")
    assert blamed(report) == culprits
    assert "pop" in [replay.where for replay in report.evidence.replays]
