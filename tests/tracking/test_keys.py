from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from mpexp.tracking.tracker import safe_key


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.text(max_size=400) | st.text("a./ -\n", max_size=8) | st.text("a./", min_size=230, max_size=300))
def test_mlflow_accepts_the_key_of_any_name(name):
    assert _validate_metric_name(safe_key(name)) is None


def test_an_ordinary_name_is_its_own_key():
    assert safe_key("grad_norm/encoder/block_1/kernel") == "grad_norm/encoder/block_1/kernel"


def test_names_that_look_alike_get_different_keys():
    middle = ["x" * 200 + letter + "x" * 200 for letter in "ab"]
    names = ["a[0]", "a(0)", "a_0_", "a🙂", "a🙃", "a//b", "a/./b", "a/_/b", *middle]
    assert len(set(map(safe_key, names))) == len(names)
