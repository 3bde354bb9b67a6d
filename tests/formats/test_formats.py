import pytest

from mpexp.formats.floats import format_of


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("float16", (2**-11, 65504, 2**-14, 2**-24)),
        ("bfloat16", (2**-8, (2 - 2**-7) * 2**127, 2**-126, 2**-133)),
        ("float32", (2**-24, (2 - 2**-23) * 2**127, 2**-126, 2**-149)),
        # It has no infinities, so it ends above the 240 that its exponent and fraction bits would suggest.
        ("float8_e4m3fn", (2**-4, 448, 2**-6, 2**-9)),
    ],
)
def test_the_limits_are_those_of_the_formats_definition(name, limits):
    found = format_of(name)
    assert (found.roundoff, found.largest, found.smallest_normal, found.smallest_subnormal) == limits
    assert found.round([found.largest, 1 + found.roundoff, found.smallest_subnormal / 2]).tolist() == [limits[1], 1, 0]
