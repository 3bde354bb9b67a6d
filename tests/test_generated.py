from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

from scripts.generated import find_truth, generate
from scripts.generated.truth import build_under
from scripts.generated.variants import VARIANTS

SQUARE_OVERFLOW = 11


@pytest.fixture(autouse=True)
def fresh_keras():
    yield
    keras.backend.clear_session(free_memory=False)


@pytest.mark.parametrize("hazard", [False, True])
def test_a_seed_always_gives_the_same_case(hazard):
    for seed in range(20):
        first = generate(seed, hazard)
        second = generate(seed, hazard)
        assert first.fingerprint == second.fingerprint
        assert first.hazard == second.hazard
        np.testing.assert_equal(first.data, second.data)


def test_seeds_give_different_models():
    assert len({generate(seed, hazard=False).fingerprint for seed in range(50)}) == 50


def test_every_kind_of_hazard_names_its_place_and_line():
    cases = {case.hazard.name: case for case in (generate(seed, hazard=True) for seed in range(200))}
    assert len(cases) >= 12
    for case in cases.values():
        file, _, line = case.hazard.source.rpartition(":")
        assert Path(file).read_text().splitlines()[int(line) - 1].strip() == case.hazard.code
        assert case.hazard.where in {"input", "loss", *(stage.name for stage in case.recipe.stages)}


@pytest.mark.slow
def test_plain_training_labels_a_hazard_faulty_and_its_twin_healthy():
    def shortened(case):
        return replace(case, recipe=replace(case.recipe, epochs=3))

    case = generate(SQUARE_OVERFLOW, hazard=True)
    assert case.hazard.name == "square_overflow"
    assert find_truth(shortened(case)).label == "faulty"
    assert find_truth(shortened(generate(SQUARE_OVERFLOW, hazard=False))).label == "healthy"


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_the_same_model_with_the_culprit_at_its_path(name):
    case = generate(SQUARE_OVERFLOW, hazard=True)
    variant = VARIANTS[name](case)
    model = build_under(variant, "float32")
    rows = case.data[0][:8]
    expected = build_under(case, "float32")(rows)
    np.testing.assert_equal(*(keras.tree.map_structure(keras.ops.convert_to_numpy, y) for y in (model(rows), expected)))
    *parents, own_name = variant.hazard.where.split("/")
    layers = model.get_layer(*parents).stages if parents else model.layers
    assert [type(layer).__name__ for layer in layers if layer.name == own_name] == ["RootMeanSquareNorm"]
