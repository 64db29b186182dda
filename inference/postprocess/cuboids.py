"""3D boxes in a camera's frame, as KITTI has them: metres, with x right, y down and z ahead."""

import math
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray

from houghnet.inference.preprocess.geometry import Floats
from houghnet.inference.replies import Box3d
from houghnet.inference.runtime.bundle import Arrays

Camera = NDArray[np.float64]
"""[3, 4]: projects to the original's pixels."""
NEAREST = 0.1
EDGES = [(a, a | bit) for a in range(8) for bit in (1, 2, 4) if not a & bit]
"""Pairs of `corners`."""
FRONT = ((4, 7), (5, 6))
"""The diagonals of the face that the object looks out of."""


def camera_of(values: ArrayLike) -> Camera:
    """From the rows of a 3x4 projection, or of 3x3 intrinsics."""
    matrix = np.reshape(np.asarray(values, np.float64), (3, -1))
    return np.pad(matrix, ((0, 0), (0, 4 - matrix.shape[1])))


def wrapped(angle: float) -> float:
    return math.remainder(angle, math.tau)


def corners(location: ArrayLike, dimensions: ArrayLike, yaw: float) -> NDArray[np.float64]:
    """[8, 3]. Bit 4 of a corner's number is the front, 2 the top and 1 the side."""
    height, width, length = np.asarray(dimensions)
    local = np.array([*product((-length / 2, length / 2), (0, -height), (-width / 2, width / 2))])
    cos, sin = math.cos(yaw), math.sin(yaw)
    return local @ np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]]) + np.asarray(location)


def describe(
    location: ArrayLike, dimensions: ArrayLike, yaw: float, alpha: float, camera: Camera
) -> Box3d:
    points = corners(location, dimensions, yaw) @ camera[:, :3].T + camera[:, 3]
    return Box3d(
        location=np.asarray(location).round(3).tolist(),
        dimensions=np.asarray(dimensions).round(3).tolist(),
        yaw=round(wrapped(yaw), 4),
        alpha=round(wrapped(alpha), 4),
        corners=(points[:, :2] / points[:, 2:].clip(min=NEAREST)).round(2).tolist(),
    )


def lift(row: Arrays, box: Floats, camera: Camera, scale: float) -> Box3d:
    """One row of the `boxes3d` graph, placed on the ray through its 2D box's centre.

    `scale` is input pixels for each original one. What looks twice as large through a lens twice
    as long is no nearer, so the graph gives depth for each pixel of focal length.
    """
    depth = float(row["depth"]) * camera[1, 1] * scale
    u, v = (box[:2] + box[2:]).astype(float) / 2
    centre = np.linalg.solve(camera[:, :3], depth * np.array([u, v, 1]) - camera[:, 3])
    dimensions = row["dimensions"].astype(float).clip(min=0.01)
    alpha = math.atan2(*row["direction"])
    yaw = alpha + math.atan2(u - camera[0, 2], camera[0, 0])
    return describe(np.add(centre, [0, dimensions[0] / 2, 0]), dimensions, yaw, alpha, camera)
