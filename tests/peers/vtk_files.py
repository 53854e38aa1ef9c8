"""The real VTK, as the other side of the tests of mesh files.

`write FOLDER` saves one mesh in every encoding, and `read FILE` prints what VTK sees in a file.
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from vtkmodules import vtkCommonCore as core
from vtkmodules import vtkCommonDataModel as model
from vtkmodules import vtkIOLegacy as legacy
from vtkmodules import vtkIOXML as xml
from vtkmodules.util import numpy_support

POINTS = 300
# VTK's number for a kind of cell, and how many points it gets.
KINDS = dict(enumerate([1, 3, 2, 4, 3, 5, 6, 4, 4, 4, 8, 8, 6, 5], start=1))
KINDS |= dict(enumerate([3, 6, 8, 10, 20, 15, 13, 9, 27], start=21))
KINDS |= {32: 18, 33: 24, 34: 7}

# VTK has no types for this module.
convert: Any = numpy_support


def make(mesh: Any, kinds: list[int]) -> Any:
    """Fills a mesh with cells on random points, and with arrays of many types."""
    random = np.random.default_rng(0)
    points = core.vtkPoints()
    # Eighths survive VTK's short text.
    points.SetData(convert.numpy_to_vtk(random.integers(-99, 99, (POINTS, 3)) / 8, deep=True))
    mesh.SetPoints(points)
    mesh.Allocate(1)
    for kind in sorted(kinds * 3):
        ids = random.choice(POINTS, KINDS[kind], replace=False).tolist()
        mesh.InsertNextCell(kind, len(ids), ids)

    def array(name: str, dtype: str, *shape: int) -> Any:
        low = 0 if dtype.startswith("u") else -99
        values = convert.numpy_to_vtk(random.integers(low, 99, shape).astype(dtype), deep=True)
        values.SetName(name)
        return values

    data = mesh.GetPointData()
    data.SetScalars(array("heat flux, 100%", "f4", POINTS))
    data.SetVectors(array("flow", "f8", POINTS, 3))
    data.GetVectors().GetRange(-1)  # Leaves metadata behind the array.
    data.SetTensors(array("stress", "f4", POINTS, 9))
    for dtype in ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]:
        data.AddArray(array(dtype, dtype, POINTS, 2))
    mesh.GetCellData().SetScalars(array("of cells", "i4", mesh.GetNumberOfCells()))
    words = core.vtkStringArray()
    words.SetName("title")
    for word in ["two words", "", "long " * 30]:
        words.InsertNextValue(word)
    mesh.GetFieldData().AddArray(words)
    return mesh


def save(writer: Any, mesh: Any, path: Path) -> None:
    writer.SetInputData(mesh)
    writer.SetFileName(str(path))
    if not writer.Write():
        sys.exit(f"could not write {path}")


def write(folder: Path) -> None:
    grid = make(model.vtkUnstructuredGrid(), list(KINDS))
    surface = make(model.vtkPolyData(), [1, 2, 3, 4, 5, 7, 9])
    for mesh, suffix, xml_writer, legacy_writer in [
        (
            grid,
            "vtu",
            xml.vtkXMLUnstructuredGridWriter,
            legacy.vtkUnstructuredGridWriter,
        ),
        (surface, "vtp", xml.vtkXMLPolyDataWriter, legacy.vtkPolyDataWriter),
    ]:
        (folder / f"{suffix}.json").write_text(json.dumps(describe(mesh)))
        modes = ["Ascii", "Binary", "Appended", "Raw"]
        for at, (mode, codec) in enumerate(
            itertools.product(modes, ["None", "ZLib", "LZ4", "LZMA"])
        ):
            writer: Any = xml_writer()
            getattr(writer, f"SetDataModeTo{mode.replace('Raw', 'Appended')}")()
            getattr(writer, f"SetCompressorTypeTo{codec}")()
            writer.SetEncodeAppendedData(mode != "Raw")
            writer.SetHeaderType(64 if at % 3 else 32)
            writer.SetByteOrder((at + at // 4) % 2)
            writer.SetBlockSize(512)
            save(writer, mesh, folder / f"{suffix}_{mode}_{codec}.{suffix}")
        for version, file_type in itertools.product([42, 51], [1, 2]):
            writer = legacy_writer()
            writer.SetFileVersion(version)
            writer.SetFileType(file_type)
            save(writer, mesh, folder / f"{suffix}_{version}_{file_type}.vtk")


def sides(cell: Any) -> list[tuple[int, int]]:
    def ids(part: Any) -> list[int]:
        return [part.GetPointId(at) for at in range(part.GetNumberOfPoints())]

    if cell.GetCellType() == model.VTK_TRIANGLE_STRIP:
        # VTK lists only a strip's outline as its edges.
        strip = ids(cell)
        return [*itertools.pairwise(strip), *zip(strip, strip[2:], strict=False)]
    found: list[tuple[int, int]] = []
    edges = (
        [cell]
        if cell.GetCellDimension() == 1
        else map(cell.GetEdge, range(cell.GetNumberOfEdges()))
    )
    for edge in edges:
        path = ids(edge)
        found += itertools.pairwise(path if edge.IsLinear() else [path[0], path[2], path[1]])
    return found


def describe(mesh: Any) -> dict[str, Any]:
    data = mesh.GetPointData()
    edges: set[tuple[int, int]] = set()
    for at in range(mesh.GetNumberOfCells()):
        for a, b in sides(mesh.GetCell(at)):
            edges |= {(a, b), (b, a)}

    def values(array: Any) -> Any:
        return convert.vtk_to_numpy(array).astype(float).ravel().tolist()

    return {
        "points": values(mesh.GetPoints().GetData()),
        "fields": {
            data.GetArrayName(at): values(data.GetArray(at))
            for at in range(data.GetNumberOfArrays())
        },
        "kinds": [mesh.GetCellType(at) for at in range(mesh.GetNumberOfCells())],
        "edges": sorted(edges),
    }


def read(path: Path) -> None:
    reader = xml.vtkXMLUnstructuredGridReader()
    reader.SetFileName(str(path))
    reader.Update()
    print(json.dumps(describe(reader.GetOutput())))


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
