"""Builds a model under a policy, with some layers pinned to float32."""

import difflib
import functools
import inspect
import os
import random
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import keras
import numpy as np

from mpexp.errors import ModelError, MpexpError
from mpexp.formats.floats import HALF
from mpexp.keras_support import integers, internals, quantization
from mpexp.keras_support.copying import copier_of
from mpexp.keras_support.foreign import way_in
from mpexp.keras_support.loading import load_retyped, source_of
from mpexp.keras_support.origins import Origin, origin_of
from mpexp.keras_support.paths import data_layers, layer_paths, pinnable_paths
from mpexp.parts.sources import stack_lines, user_line
from mpexp.pins import OUTSIDE_LAYERS, named_by
from mpexp.settings import FLOAT32, Execution, Policy, PolicySource

Builder = Callable[[], keras.Model]
Source: TypeAlias = Builder | keras.Model | str | os.PathLike[str]
"""A function that builds a model, a model, or the path of a `.keras` file."""
Identity = tuple[str, str, int]
"""Class, name and how many such came before: what tells a layer's twin in another build."""


_POLICIES: WeakKeyDictionary[keras.Model, Policy] = WeakKeyDictionary()
_SETTINGS = "_mpexp_settings"


def build_model(
    build: Source,
    policy: PolicySource = "mixed_float16",
    keep_float32: Sequence[str] = (),
    loss_scale: str | float = "auto",
    keep_bfloat16: Sequence[str] = (),
    module: str | None = None,
) -> keras.Model:
    """Calls `build` under `policy`, keeping the named layers and their sublayers in float32.

    A pin is a layer's path, a glob, a class name, `"input"` or `"loss"`. The global policy is left as it was, yet
    policy and pins also hold for sublayers that are only created at the first call. With pins, `build` is called twice.
    A policy that quantizes leaves out the layers in `keep_bfloat16`. Under int8 and int4 the model must come with its
    trained weights. An emulated recipe is no part of what `model.save` writes.

    `build` may be a model, which is copied and left as it is, or the path of a `.keras` file, whose custom layers the
    file or module named in `module` defines.
    """
    chosen = Policy.of(policy, loss_scale, keep_float32, keep_bfloat16)
    precision = chosen.precision
    construction = Construction(chosen, postpones=precision.is_for_serving)
    model = construction.run(builder_of(build, module, compiled=not precision.is_for_serving))
    _require_reached(construction)
    if precision.is_for_serving:
        construction.quantize_for_serving()
    if precision.quantization and precision.is_coarse and model.built:
        quantization.require_quantized(model, precision.quantization)
    return model


def builder_of(source: Source, module: str | None = None, compiled: bool = True) -> Builder:
    """Without `compiled`, the models need only predict."""
    if isinstance(source, str | os.PathLike):
        return functools.partial(load_retyped, os.fspath(source), module)
    if isinstance(source, keras.Model):
        return copier_of(source, compiled)
    require_builder(source)
    return source


class Construction:
    """One build of a model, which goes on whenever a layer creates sublayers at its first call."""

    def __init__(
        self,
        policy: Policy,
        rehearsal: "Construction | None" = None,
        wide: Sequence[keras.Layer] = (),
        postpones: bool = False,
    ) -> None:
        """`rehearsal` is a finished float32 build, which spares pins a build of their own.

        The twins of its layers in `wide` are pinned too. If it `postpones`, the builder's own calls that quantize to
        integers wait for `quantize_for_serving`.
        """
        self.policy, self._rehearsal, self._postpones = policy, rehearsal, postpones
        self.model: keras.Model | None = None
        self.identities: dict[int, Identity] = {}
        """The identity of everything made by this build, by `id`."""
        self.origins: dict[int, Origin] = {}
        """The origin of each layer, loss and optimizer of a float32 build, by `id`."""
        self.made: list[Any] = []
        self.loaded: set[int] = set()
        """The `id` of each part that was made from a stored config."""
        self._made_by_builder: dict[int, Identity] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._names = internals.new_name_counters()
        known = rehearsal.identities if rehearsal else {}
        self._pinned = {known[id(layer)] for layer in _with_sublayers(wide) if id(layer) in known}
        self._watching = False
        self.widened_weights = False
        """Whether a float32 build gave float32 to a weight for which a layer asked for half precision."""

    def run(self, build: Builder) -> keras.Model:
        require_builder(build)
        if self.policy.keep_float32:
            # A layer fixes its dtype when it is made, before it has a path. So find the paths on a rehearsal.
            rehearsal = self._rehearsal or Construction(FLOAT32)
            with preserved_random_state():
                rehearsed = rehearsal.run(build) if rehearsal.model is None else rehearsal.model
            known = rehearsal._made_by_builder
            self._pinned |= {
                known[id(layer)] for layer in pinned_layers(self.policy.keep_float32, rehearsed) if id(layer) in known
            }
        postponing = integers.postponing([]) if self._postpones else nullcontext()
        with self._scope(self.policy.keras_name), _noting_scaler_settings(), postponing:
            model, left_behind = build(), keras.config.dtype_policy().name
        require_model(model, "The builder")
        self.model, self._made_by_builder = model, dict(self.identities)
        _require_policy(self.policy, left_behind, model)
        self._quantize(layer_paths(model).values())
        if "input" in self.policy.keep_float32:
            model.autocast = False
        if all(layer.built for layer in layer_paths(model).values()) and model.built:
            check_pins(self.policy, model)
        _set_loss_scale(model, self.policy.loss_scale)
        _POLICIES[model] = self.policy
        return model

    def quantize_for_serving(self) -> None:
        """Call it once the model is built, and has its final weights."""
        model, mode = self.model, self.policy.name
        if model is None or not model.built:
            raise ModelError(f"{mode} rounds trained weights, so the builder must build the model and load them.")
        require_mode(model, self.policy)
        integers.quantize(model, mode, set(map(id, pinned_layers(self.policy.keep_float32, model))))

    @contextmanager
    def _scope(self, policy: str) -> Iterator[None]:
        with internals.construction_scope(policy, self._names):
            if self._watching:
                yield
                return
            self._watching = True
            try:
                with (
                    internals.on_construction(self._adopt),
                    internals.replaced(keras.Layer, "add_weight", self._adding),
                ):
                    yield
            finally:
                self._watching = False

    def _adding(self, add_weight: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(add_weight)
        def widening(layer: keras.Layer, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
            if dtype is not None and keras.backend.standardize_dtype(dtype) in HALF:
                dtype, self.widened_weights = "float32", True
            return add_weight(layer, *args, **kwargs, **({} if dtype is None else {"dtype": dtype}))

        return widening if self.policy.name == "float32" else add_weight

    def _adopt(self, made: Any) -> None:
        kind = (type(made).__name__, made.name)
        identity = self.identities[id(made)] = (*kind, self._counts[kind])
        self._counts[kind] += 1
        self.made.append(made)
        if internals.is_deserializing():
            self.loaded.add(id(made))
        # The reference must be float32 even where the builder asks for half precision by name.
        reference = self.policy.name == "float32"
        if reference:
            self.origins[id(made)] = origin_of(made, Construction.run.__code__)
        is_pinned_loss = isinstance(made, keras.Loss) and "loss" in self.policy.keep_float32
        if is_pinned_loss or (reference and isinstance(made, keras.Loss | keras.Metric)):
            if made.dtype in HALF:
                internals.set_dtype(made, "float32")
        elif isinstance(made, keras.Layer):
            if reference or identity in self._pinned:
                pin_layer(made)
            internals.around_first_build(made, functools.partial(self._building, made, identity))

    @contextmanager
    def _building(self, layer: keras.Layer, identity: Identity) -> Iterator[None]:
        pinned = identity in self._pinned or any(layer is other for other in self._pin_late_layers())
        with self._scope("float32" if pinned else self.policy.keras_name):
            yield
        self._pin_late_layers()
        if self.model is not None:
            self._quantize([layer])

    def _quantize(self, layers: Iterable[keras.Layer]) -> None:
        """Quantizes those that are built. It also undoes the builder's own quantization wherever that must not be."""
        policy, precision = self.policy, self.policy.precision
        asked = None if precision.is_for_serving else precision.quantization
        layers = [
            one
            for one in layers
            if one.built and (quantization.trained_under(one) or quantization.takes_quantization(one))
        ]
        pins = (*policy.keep_float32, *policy.keep_bfloat16)
        kept = set(map(id, pinned_layers(pins, self.model))) if pins and layers else set()
        for layer in layers:
            present = quantization.trained_under(layer)
            # The builder's own float8 is Keras's, and so stays a part of the model under a plain half-precision policy.
            wanted = asked or (present if quantization.has_scales(layer) else None)
            if policy.keras_name == "float32" or id(layer) in kept or self.identities.get(id(layer)) in self._pinned:
                wanted = None
            if present and present != wanted:
                quantization.dequantize(layer)
            if wanted and wanted != present:
                quantization.quantize(layer, wanted)
        if any(map(quantization.has_scales, layers)) and asked and self.model.built:  # type: ignore[union-attr]
            internals.track_again(self.model)

    def _pin_late_layers(self) -> list[keras.Layer]:
        layers = (
            pinned_layers(self.policy.keep_float32, self.model)
            if self.model is not None and self.policy.keep_float32
            else []
        )
        for layer in layers:
            pin_layer(layer)
        return layers


def policy_of(model: keras.Model) -> Policy:
    """Gives the policy that mpexp built the model under, or else the half-precision policy of most of its layers."""
    names = Counter(layer.dtype_policy.name for layer in (model, *layer_paths(model).values()))
    halves = [name for name, _ in names.most_common() if name.removeprefix("mixed_") in HALF]
    if model not in _POLICIES and quantization.layers_with_scales(model) and "mixed_float16" not in halves:
        return Policy(
            quantization.MODE,
            keep_bfloat16=tuple(
                path for path, one in layer_paths(model).items() if quantization.takes_quantization(one)
            ),
        )
    return _POLICIES.get(model) or Policy(next(iter(halves), "float32"))


def execution_of(model: keras.Model) -> Execution:
    if keras.backend.backend() == "torch":  # There, `jit_compile` asks for `torch.compile`.
        return Execution.GRAPH if model.jit_compile and not model.run_eagerly else Execution.EAGER
    return Execution.EAGER if model.run_eagerly else Execution.XLA if model.jit_compile else Execution.GRAPH


def require_mode(model: keras.Model, policy: Policy) -> None:
    """A builder that quantizes itself to integers is compared with its unquantized self, under that very mode."""
    modes = {path: call.mode for path, call in integers.postponed_calls(model).items()}
    if modes and policy.name not in modes.values():
        path, mode = next(iter(modes.items()))
        raise ModelError(
            f"The builder quantizes {path} to {mode}, which is for serving. Scan it with task=scan policy={mode}, or "
            f"for {policy.name} return the model before the call of quantize."
        )


def require_builder(build: Builder) -> None:
    if not callable(build) or isinstance(build, keras.Layer) or way_in(build):
        raise ModelError(
            f"Expected a function that builds a new model, but got a {type(build).__name__}. {way_in(build)}".strip()
        )


def require_model(model: Any, maker: str) -> None:
    if not isinstance(model, keras.Model):
        way_out = way_in(model) or "End it with `return model`."
        raise ModelError(f"{maker} returned {type(model).__name__}, not a Keras model. {way_out}")


def _require_reached(construction: Construction) -> None:
    """A layer that is loaded, or that existed before, keeps the dtype that it has."""
    model, policy = construction.model, construction.policy
    layers = layer_paths(model).values()
    is_foreign = any(id(layer) in construction.loaded or id(layer) not in construction.identities for layer in layers)
    is_reached = any(layer.compute_dtype == policy.compute_dtype for layer in layers if not internals.graph_of(layer))
    if is_foreign and not is_reached and not source_of(model):
        raise ModelError(
            f"No layer of the builder's model took {policy.name}: one that is loaded or reused keeps its dtype. Give "
            "build_model the model itself, or the path of its .keras file."
        )


def _require_policy(policy: Policy, left_behind: str, model: keras.Model) -> None:
    """A builder may switch the global policy for a part of the model. The reference is pinned whatever it does."""
    reached = any(layer.dtype_policy.name == policy.keras_name for layer in (model, *layer_paths(model).values()))
    if left_behind != policy.keras_name and not reached and policy.name != "float32":
        raise ModelError(
            f"The builder sets the global policy to {left_behind}, so no layer gets {policy.name}. Remove its call of "
            "set_global_policy, set_dtype_policy or clear_session: mpexp sets the policy around the builder."
        )


def check_pins(policy: Policy, model: keras.Model) -> None:
    kinds = _kinds(pinnable_paths(model))
    paths = list(kinds)
    pins = [("keep_float32", pin) for pin in policy.keep_float32 if pin not in OUTSIDE_LAYERS]
    for key, pin in [*pins, *(("keep_bfloat16", pin) for pin in policy.keep_bfloat16)]:
        if not named_by(pin, kinds):
            near = [path for path in paths if path.endswith(f"/{pin}")]
            near = near or difflib.get_close_matches(pin, {*paths, *kinds.values()})
            outside_layers = OUTSIDE_LAYERS if key == "keep_float32" else ()
            choices = ", ".join(near or [*paths[:20], *outside_layers])
            raise MpexpError(f"{key} names {pin!r}, which matches no layer. Choose from: {choices}.")


@contextmanager
def preserved_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def pinned_layers(pins: Sequence[str], model: keras.Model) -> list[keras.Layer]:
    layers = pinnable_paths(model)
    kinds = _kinds(layers)
    named = [layers[path] for pin in pins for path in named_by(pin, kinds)]
    if "input" in pins:
        named += internals.input_readers(model)
    if "data" in pins:
        named += data_layers(model)
    return _with_sublayers(named)


def _with_sublayers(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    return [member for layer in layers for member in (layer, *layer_paths(layer).values())]


def _kinds(layers: dict[str, keras.Layer]) -> dict[str, str]:
    return {path: type(layer).__name__ for path, layer in layers.items()}


def pin_layer(layer: keras.Layer, dtype: str = "float32") -> None:
    """Widens a layer to float32 or float64, if it computes in anything narrower."""
    narrower = HALF if dtype == "float32" else (*HALF, "float32")
    policies = layer.dtype_policy
    if isinstance(policies, keras.dtype_policies.DTypePolicyMap) and not layer.built:
        # A saved layer hands the map to its sublayers, of which the quantized ones must load their scales.
        kept = {
            path: quantization.policy_over(dtype)
            for path in policies
            if policies[path].quantization_mode == quantization.MODE
        }
        layer.dtype_policy = policy_map(dtype, kept)
        return
    # Not `layer.compute_dtype`, which a subclass may compute from attributes that it has yet to set.
    if layer.dtype_policy.compute_dtype in narrower:
        # A saved quantized layer must load its scales before it can give them up.
        layer.dtype_policy = quantization.policy_over(dtype) if quantization.has_scales(layer) else dtype


def policy_map(default: str, names: dict[str, str]) -> keras.dtype_policies.DTypePolicyMap:
    """Makes a map of policies. `names` holds their names, by the pattern of the Keras paths that get each."""
    policies = {pattern: keras.dtype_policies.get(name) for pattern, name in names.items()}
    return keras.dtype_policies.DTypePolicyMap(default, policies)


def scaler_settings(optimizer: keras.Optimizer) -> dict[str, str | None]:
    """Gives the attributes that a builder set on a finished loss scaler, each with the line that did so."""
    return vars(optimizer).get(_SETTINGS, {})


@contextmanager
def _noting_scaler_settings() -> Iterator[None]:
    def wrap(assign: Callable[..., None]) -> Callable[..., None]:
        def noting(scaler: keras.Optimizer, name: str, value: Any) -> None:
            assign(scaler, name, value)
            methods = {
                frame.f_code.co_name
                for frame, _ in traceback.walk_stack(inspect.currentframe())
                if frame.f_locals.get("self") is scaler
            }
            if not methods & {"__init__", "build"}:
                vars(scaler).setdefault(_SETTINGS, {})[name] = user_line(stack_lines())

        return noting

    with internals.replaced(keras.optimizers.LossScaleOptimizer, "__setattr__", wrap):
        yield


def _set_loss_scale(model: keras.Model, loss_scale: str | float) -> None:
    if loss_scale == "auto":
        return
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        raise ModelError(f"loss_scale={loss_scale} needs a model that is compiled with an optimizer. Use auto.")
    scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if loss_scale == "dynamic":
        model.optimizer = optimizer if scaled else keras.optimizers.LossScaleOptimizer(optimizer)
    else:
        model.optimizer = optimizer.inner_optimizer if scaled else optimizer
        model.optimizer.loss_scale_factor = None if loss_scale == "none" else float(loss_scale)
