"""Seeded synthetic surveys: rolling terrain with buildings and trees, seen from above."""

import math

import numpy as np
from scipy.spatial import KDTree

from mpexp.data.clouds.assembly import assemble
from mpexp.data.clouds.cloud import Cloud, Grid, Recipe
from mpexp.data.dataset import Dataset
from mpexp.errors import MpexpError
from mpexp.settings import require_integer

GROUND, VEGETATION, BUILDING = range(3)
CODES = (2, 5, 6)
"""What LAS calls those classes."""
SURVEY_ORIGIN = (770_000.0, 6_277_000.0, 120.0)
"""Projected coordinates of a realistic size: too large for float16, and too fine for float32."""
AREA_PER_BUILDING, AREA_PER_TREE = 400.0, 160.0
"""A scene has one building, and one tree, for each area of this many square metres."""
MISLABELLED = 0.05
"""The share of labels drawn at random. It keeps the loss away from 0, where ratios of losses are mostly noise."""
MOST_POINTS = 100_000_000


def scenes(
    *,
    seed: int,
    batch_size: int,
    count: int = 16,
    validation_count: int = 4,
    size: float = 24.0,
    density: float = 6.0,
    cell_size: float = 0.75,
    patch_cells: int = 1024,
    depths: int = 3,
    window: int = 1,
) -> Dataset:
    """Draws `count` square scenes to train on and `validation_count` more.

    Each is `size` metres wide, with `density` points a m².
    """
    grid = Grid(cell_size, patch_cells, depths, window)
    require_integer("dataset.count", count, 1)
    require_integer("dataset.validation_count", validation_count, 1)
    if not (size >= 16 and density >= 0.1 and (count + validation_count) * size * size * density <= MOST_POINTS):
        raise MpexpError(
            f"dataset.size={size!r} with dataset.density={density!r} is not valid. Give a size of at least 16 m and "
            f"at least 0.1 points a square metre, for at most {MOST_POINTS:,} points over all scenes."
        )
    generator = np.random.default_rng(seed)
    clouds = [scene(generator, size, density) for _ in range(count + validation_count)]
    return assemble(clouds[:count], clouds[count:], Recipe(grid, CODES), batch_size=batch_size, seed=seed)


def scene(generator: np.random.Generator, size: float, density: float) -> Cloud:
    """Draws one scene, which is mostly ground.

    Intensity and echoes overlap between the classes, so shape has to settle the label.
    """
    count = round(size * size * density)
    xy = generator.uniform(0, size, (count, 2))
    labels = np.full(count, GROUND, np.int16)
    height = np.zeros(count)
    index = KDTree(xy)

    for centre in generator.uniform(0, size, (math.ceil(size * size / AREA_PER_BUILDING), 2)):
        half, angle = generator.uniform(3, 5.5, 2), generator.uniform(0, math.pi)
        near = np.array(index.query_ball_point(centre, math.hypot(*half)), int)
        axes = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        inset = half - np.abs((xy[near] - centre) @ axes)
        roof = (inset > 0).all(axis=1)
        eaves, pitch = generator.uniform(3, 9), generator.uniform(0, 0.6)
        labels[near[roof]], height[near[roof]] = BUILDING, eaves + pitch * inset[roof, 0]

    for centre in generator.uniform(0, size, (math.ceil(size * size / AREA_PER_TREE), 2)):
        radius, top = generator.uniform(2, 3.5), generator.uniform(5, 12)
        near = np.array(index.query_ball_point(centre, radius), int)
        # A quarter of the pulses pass through the crown to the ground.
        crown = near[(labels[near] == GROUND) & (generator.random(len(near)) < 0.75)]
        thickness = np.sqrt(np.maximum(radius**2 - np.square(xy[crown] - centre).sum(axis=1), 0))
        labels[crown], height[crown] = VEGETATION, top - radius + thickness * generator.uniform(-0.6, 1, len(crown))

    waves, phases = generator.normal(0, 0.08, (2, 3)), generator.uniform(0, math.tau, 3)
    z = 0.7 * np.sin(xy @ waves + phases).sum(axis=1) + height + generator.normal(0, 0.04, count)
    intensity = np.clip(generator.normal(np.array([0.55, 0.45, 0.55])[labels], 0.2), 0, 1)
    echoed = generator.random(count) < np.array([0.1, 0.4, 0.1])[labels]
    labels = np.where(generator.random(count) < MISLABELLED, generator.permutation(labels), labels)
    xyz = np.column_stack([xy, z]) + SURVEY_ORIGIN + generator.uniform(0, (1000, 1000, 100))
    return Cloud("the synthetic scene", xyz, np.column_stack([intensity, echoed]).astype(np.float32), labels)
