import re
import struct
import warnings

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

from mpexp.data.clouds.cloud import IGNORED
from mpexp.data.clouds.las import las
from mpexp.errors import DataError, MpexpError
from tests.data.clouds.refused import REFUSED

POINTS = 16 * 16 * 6


def load(path, **options):
    return las(path=path, seed=0, batch_size=4, **options)


def labels(*sequencers):
    return np.concatenate([patch.point_labels for batches in sequencers for group in batches.groups for patch in group])


def all_labels(dataset):
    return labels(dataset.train, dataset.validation)


def assign(name, value, points=slice(None)):
    def edit(tile):
        values = np.array(tile[name])
        values[points] = value
        tile[name] = values

    return edit


def keep(points):
    def edit(tile):
        tile.points = tile.points[points].copy()

    return edit


@pytest.mark.parametrize("suffix", [".las", ".LAZ"])
@pytest.mark.parametrize(
    ("version", "point_format"),
    [*(("1.2", n) for n in range(4)), ("1.3", 4), ("1.3", 5), *(("1.4", n) for n in (1, 6, 7, 8, 9, 10))],
)
def test_every_version_and_point_format_gives_the_same_batches(write_tile, version, point_format, suffix):
    dataset = load(write_tile(f"other{suffix}", version=version, point_format=point_format))
    np.testing.assert_equal(dataset.train[0], load(write_tile()).train[0])


def test_intensity_has_one_scale_whatever_the_sensor(write_tile):
    def eight_bits(tile):
        tile.intensity = tile.intensity // 257

    wide, narrow, none = (
        load(write_tile(edit=edit)).train[0][0]["features"] for edit in (None, eight_bits, assign("intensity", 0))
    )
    np.testing.assert_allclose(narrow, wide, atol=0.01)
    assert wide[:, 2].max() == 1
    assert not none[:, 2].any()


@pytest.mark.parametrize(("name", "value"), [("withheld", 1), ("classification", 7), ("classification", 18)])
@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_and_noise_points_leave_no_trace(write_tile, name, value, point_format):
    def spoil(tile):
        assign(name, value, slice(50))(tile)
        assign("z", -900, slice(50))(tile)

    spoilt = load(write_tile(point_format=point_format, edit=spoil))
    np.testing.assert_equal(spoilt.train[0], load(write_tile(edit=keep(slice(50, None)))).train[0])


def test_a_noise_code_can_be_a_class(write_tile):
    dataset = load(write_tile(edit=assign("classification", 7, slice(300))), classes={"ground": [2], "noise": [7]})
    assert (all_labels(dataset) == 1).sum() == 300


def test_codes_are_found_merged_or_ignored(write_tile):
    path = write_tile(edit=assign("classification", [0] * 10 + [200] * 20, slice(30)))
    count = np.bincount(laspy.read(path).classification)
    found, merged = load(path), load(path, classes={"above": [5, 200], "ground": [2], "water": [9]})
    assert (found.classes, merged.classes, load(path, ignore=[0, 200]).classes) == (4, 3, 3)
    assert np.bincount(all_labels(found) - IGNORED).tolist() == count[[0, 2, 5, 6, 200]].tolist()
    assert np.bincount(all_labels(merged) - IGNORED).tolist() == [10 + count[6], 20 + count[5], count[2]]


MARKED = assign("classification", [8] * 100 + [12] * 200, slice(300))


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 0), ("1.4", 5)])
def test_overlap_and_key_points_are_context_unless_they_are_named(write_tile, version, point_format):
    path = write_tile(version=version, point_format=point_format, edit=MARKED)
    with pytest.warns(UserWarning, match=r"100 points of code 8 .*200 points of code 12 .*dataset\.classes"):
        dataset = load(path)
    assert (dataset.classes, (all_labels(dataset) == IGNORED).sum(), len(all_labels(dataset))) == (3, 300, POINTS)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert load(path, ignore=[8, 12]).classes == 3
        assert (all_labels(load(path, classes={"ground": [2], "overlap": [12]})) == 1).sum() == 200


def test_those_codes_are_classes_in_a_newer_format_or_another_dimension(write_tile, tmp_path):
    old = write_tile(
        "a.las", point_format=1, edit=lambda tile: (MARKED(tile), assign("user_data", 12, slice(700))(tile))
    )
    assert load(old, label="user_data", ignore=[]).classes == 2
    write_tile("b.las", point_format=6, edit=MARKED)
    with pytest.warns(UserWarning, match="200 points of code 12"):
        dataset = load(tmp_path)
    assert dataset.classes == 5
    assert [(labels(part) == IGNORED).sum() for part in (dataset.train, dataset.validation)] == [300, 0]


def test_options_that_cannot_act_on_these_tiles_are_reported(write_tile, tmp_path):
    assert not load(write_tile("a.las")).unused
    assert list(load(tmp_path, classes={"ground": [2], "building": [6]}).unused) == ["ignore"]
    write_tile("b.las")
    assert list(load(tmp_path).unused) == ["holdout"]
    write_tile("c.las")
    assert not load(tmp_path).unused


def test_labels_can_come_from_extra_bytes(write_tile):
    def extend(tile):
        kinds = {"species": "f4", "normal": "3f8", "range": "f4"}
        tile.add_extra_dims([laspy.ExtraBytesParams(name, kind) for name, kind in kinds.items()])
        tile.species, tile.range = np.where(tile.classification == 5, 1000, -3), np.full(POINTS, 0.5)

    path = write_tile(edit=extend)
    assert (load(path).classes, load(path, label="species").classes) == (3, 2)
    for label, cause in (("normal", "whole number"), ("range", "whole"), ("X", "different labels"), ("no", "species")):
        with pytest.raises(DataError, match=cause):
            load(path, label=label)


@pytest.mark.parametrize("pattern", ["", "*.*"])
def test_the_last_tile_by_name_is_held_out(write_tile, tmp_path, pattern):
    for name, size in (("c.LAS", 20), ("a.laz", 16), ("b.las", 16)):
        write_tile(name, size=size)
    for name in ("notes.txt", "._a.laz"):
        (tmp_path / name).write_text("not a tile")
    dataset = load(tmp_path / pattern, headings=3)
    assert (len(labels(dataset.train)), len(labels(dataset.validation))) == (3 * 2 * POINTS, 20 * 20 * 6)


def test_a_single_tile_holds_out_a_strip(write_tile):
    dataset = load(write_tile("é [1] 100%?.las"), holdout=0.25)
    assert len(labels(dataset.validation)) == pytest.approx(POINTS / 4, abs=2)
    assert np.ptp(dataset.validation.groups[0][0].cells[:, :2], axis=0).min() <= 9


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (keep(slice(0)), "no points"),
        (keep(slice(1)), "only one point"),
        (keep([0] * 9), "only one class"),
        (assign("withheld", 1), "no points left"),
        (assign("classification", 0), "unlabelled"),
        (assign("classification", 2), "only one class"),
        (keep(slice(40)), "too sparse"),
    ],
)
def test_an_unusable_tile_is_refused_with_its_cause(write_tile, edit, cause):
    with pytest.raises(DataError, match=f"tile.las.*{cause}"):
        load(write_tile(edit=edit))


def test_a_split_without_labels_or_without_two_classes_is_refused(write_tile, tmp_path):
    def unlabel_the_far_sides(tile):
        far = (np.asarray(tile.x) > tile.x.min() + 10) | (np.asarray(tile.y) > tile.y.min() + 10)
        assign("classification", 0, far)(tile)

    with pytest.raises(DataError, match="no labelled point to score"):
        load(write_tile(edit=unlabel_the_far_sides))
    write_tile("a.las", edit=assign("classification", 2))
    with pytest.raises(DataError, match=r"training cells of .*a\.las have only one class"):
        load(tmp_path)


def test_the_cell_size_suggested_for_a_sparse_tile_works(write_tile):
    path = write_tile(unit=0.02)
    with pytest.raises(DataError, match="too sparse") as refusal:
        load(path)
    assert load(path, cell_size=float(re.findall(r"cell_size=([\d.]+)\.", str(refusal.value))[0])).classes == 3


@pytest.mark.parametrize("name", ["tile.las", "tile.laz"])
def test_a_truncated_file_is_named_wherever_it_ends(write_tile, name):
    def add_record(tile):
        tile.evlrs = VLRList([laspy.VLR("someone", 1, "", b"x" * 100)])

    path = write_tile(name, edit=add_record)
    whole = path.read_bytes()
    for size in (0, 3, 100, 227, 300, 375, 400, 473, 375 + 30 * 50, len(whole) // 2, len(whole) - 165, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=f"{name} is truncated"):
            load(path)


@pytest.mark.parametrize("part", ["record count", "chunk count"])
def test_a_count_that_would_hang_or_abort_the_reader_is_refused(write_tile, part):
    path = write_tile("tile.laz")
    content = bytearray(path.read_bytes())
    chunk_table = struct.unpack_from("<q", content, struct.unpack_from("<I", content, 96)[0])[0]
    struct.pack_into("<I", content, 100 if part == "record count" else chunk_table + 4, 2**31)
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"tile\.laz is damaged"):
        load(path)


def test_a_path_without_tiles_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"holds no \.las"):
        load(tmp_path)
    with pytest.raises(DataError, match="does not exist"):
        load(tmp_path / "missing.laz")
    (tmp_path / "page.las").write_text("<html>Not found</html>" * 50)
    with pytest.raises(DataError, match=r"page\.las .*not a LAS"):
        load(tmp_path)


@pytest.mark.parametrize(
    "limits", [{"max_points": POINTS - 1}, {"max_points": POINTS, "headings": 2}, {"max_extent": 30}]
)
def test_limits_are_refused_before_any_point_is_read(write_tile, monkeypatch, limits):
    path = write_tile()
    assert load(path, max_points=POINTS, max_extent=40).classes == 3
    monkeypatch.delattr(laspy.LasReader, "read_points")
    with pytest.raises(DataError, match=f"dataset.{next(iter(limits))}"):
        load(path, **limits)


def test_stale_header_bounds_do_not_hide_a_stray_point(write_tile):
    path = write_tile(edit=assign("z", 1e6, 0))
    content = bytearray(path.read_bytes())
    struct.pack_into("<6d", content, 179, *[0.0] * 6)
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"along z.*max_extent"):
        load(path)


@pytest.mark.parametrize(
    "option",
    [
        {"classes": {"a": [2], "b": [2, 5]}},
        {"classes": {"a": [2]}},
        {"classes": {"a": 2, "b": [5]}},
        {"holdout": 1.0},
        {"unit": "yard"},
        {"headings": 0},
    ],
)
def test_refuses_options_that_are_not_valid(write_tile, option):
    with pytest.raises(MpexpError, match=f"dataset.{next(iter(option))}"):
        load(write_tile(), **option)


@pytest.mark.parametrize(("name", "cause"), REFUSED)
def test_real_files_are_refused_with_their_cause(real_data, name, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        load(real_data / "pointclouds/formats" / name)


def test_a_real_survey_in_feet_is_read_in_metres(real_data):
    dataset = load(real_data / "pointclouds/nebraska")
    assert (dataset.classes, len(all_labels(dataset))) == (5, 25_408 - 25)
    north = np.concatenate([patch.cells[:, 1] for group in dataset.train.groups for patch in group])
    assert north.max() == int(39.98 * 0.3048 / 0.5)
