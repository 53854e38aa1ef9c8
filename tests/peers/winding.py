"""libigl's exact winding number: winding.py MESH.obj POINTS.npy OUT.npy."""

import importlib
import sys

import numpy as np

igl = importlib.import_module("igl")
mesh, points, output = sys.argv[1:]
vertices, faces = igl.read_triangle_mesh(mesh)
np.save(output, igl.winding_number(vertices, faces, np.load(points)))
