import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr

from mpexp.data.clouds.lasfile import metres_per_unit, read_header, read_points
from mpexp.errors import DataError

US_FOOT = 1200 / 3937


def wkt(system, version="WKT1_GDAL"):
    return WktCoordinateSystemVlr(pyproj.CRS(system).to_wkt(version))


def geo_keys(keys):
    record = GeoKeyDirectoryVlr()
    record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
    record.geo_keys_header.number_of_keys = len(keys)
    return record


@pytest.mark.parametrize(
    ("records", "horizontal", "vertical"),
    [
        ([], 1, 1),
        ([wkt("EPSG:2154")], 1, 1),
        ([wkt("EPSG:6880")], US_FOOT, US_FOOT),
        ([wkt("EPSG:6880", "WKT2_2019")], US_FOOT, US_FOOT),
        ([wkt("EPSG:6880+5703")], US_FOOT, 1),
        ([geo_keys({3072: 2222})], 0.3048, 0.3048),
        ([geo_keys({3072: 32104, 3076: 9003})], US_FOOT, US_FOOT),
        ([geo_keys({3072: 26915, 4099: 9002})], 1, 0.3048),
        ([geo_keys({3072: 26915, 4096: 6360})], 1, US_FOOT),
        ([WktCoordinateSystemVlr("PROJCS[oops"), geo_keys({3072: 32767, 3076: 9002})], 0.3048, 0.3048),
    ],
)
def test_points_arrive_in_metres(write_tile, records, horizontal, vertical):
    path = write_tile(unit=np.array([horizontal, horizontal, vertical]), records=records)
    cloud = read_points(read_header(path, "auto"), "classification", ()).cloud
    np.testing.assert_allclose(cloud.xyz, laspy.read(write_tile("metres.las")).xyz, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (wkt("EPSG:4326"), "degrees"),
        (geo_keys({1024: 2, 2048: 4326}), "degrees"),
        (wkt("EPSG:4978"), "geocentric"),
        (WktCoordinateSystemVlr("PROJCS[oops"), "unit is unknown"),
    ],
)
def test_refuses_coordinates_that_are_no_lengths_unless_told_the_unit(write_tile, record, cause):
    path = write_tile(records=[record])
    with pytest.raises(DataError, match=f"tile.las.*{cause}.*dataset.unit"):
        read_header(path, "auto")
    assert read_header(path, "foot").metres.tolist() == [0.3048] * 3


def test_tells_unstated_degrees_from_a_local_frame():
    header = laspy.LasHeader()
    header.scales, header.mins, header.maxs = np.full(3, 1e-7), np.array([2, 48, 30]), np.array([22, 68, 60])
    assert metres_per_unit(header, "scan.las").tolist() == [1, 1, 1]
    header.maxs = np.array([2.01, 48.01, 60])
    with pytest.raises(DataError, match="degrees"):
        metres_per_unit(header, "scan.las")
