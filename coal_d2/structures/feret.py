"""Feret (caliper) diameters of a convex polygon."""

import cmath
import math

import numpy as np


def compute_min_feret(hull: np.ndarray) -> tuple[float, float]:
    """Return the minimum Feret diameter, and its direction in degrees from the x axis towards y, in [0, 180).

    Args:
        hull: (K, 2) distinct vertices of a convex polygon, in order.
    """
    points = np.ascontiguousarray(hull, np.float64)
    vertices = points.view(complex)[:, 0]
    edges = vertices - np.concatenate([vertices[-1:], vertices[:-1]])
    # The minimum width of a convex polygon is perpendicular to one of its edges.
    normals = (1j * edges / np.abs(edges)).view(float).reshape(-1, 2)
    projections = points @ normals.T
    widths = np.abs(projections - projections.diagonal()).max(0)
    edge_index = int(widths.argmin())
    angle = (math.degrees(cmath.phase(edges[edge_index])) + 90) % 180
    return float(widths[edge_index]), angle


def compute_max_feret(hull: np.ndarray) -> float:
    """Return the maximum Feret diameter, which is the largest distance between two of the (K, 2) vertices."""
    vertices = np.ascontiguousarray(hull, np.float64).view(complex)[:, 0]
    return float(np.abs(vertices - vertices[:, None]).max())
