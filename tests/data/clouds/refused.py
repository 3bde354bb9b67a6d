"""The real files that cannot be trained on, each with its cause."""

REFUSED = [
    ("simple.laz", "too sparse"),
    ("extrabytes.las", "too sparse"),
    ("1_4_w_evlr.laz", "only one class"),
    ("1.2_0.las", "only one point"),
    ("no-points.las", "no points"),
    ("epsg_4326.las", "degrees"),
]
