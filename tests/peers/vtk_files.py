"""The real VTK, as the other side of the tests of mesh files.

`write FOLDER` saves one mesh in every encoding, and `read FILE` prints what VTK sees in a file.
`shapes FOLDER` saves pieces and grids, each with a `.json` of what VTK reads from it.
`large FOLDER` saves one big cloud in several ways.
"""

import functools
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from vtkmodules import vtkCommonCore as core
from vtkmodules import vtkCommonDataModel as model
from vtkmodules import vtkCommonExecutionModel as execution
from vtkmodules import vtkIOLegacy as legacy
from vtkmodules import vtkIOParallelXML as parallel
from vtkmodules import vtkIOXML as xml
from vtkmodules.util import numpy_support
from vtkmodules.util.vtkAlgorithm import VTKPythonAlgorithmBase

POINTS = 300
# VTK's number for a kind of cell, and how many points it gets.
KINDS = dict(enumerate([1, 3, 2, 4, 3, 5, 6, 4, 4, 4, 8, 8, 6, 5, 10, 12], start=1))
KINDS |= dict(enumerate([3, 6, 8, 10, 20, 15, 13, 9, 27], start=21))
KINDS |= {32: 18, 33: 24, 34: 7, 42: 20}

# VTK has no types for this module.
convert: Any = numpy_support
PIPELINE: Any = execution.vtkStreamingDemandDrivenPipeline


def dodecahedron(ids: list[int]) -> list[int]:
    """The number of faces, and then each face's number of points and the points."""
    faces = [ids[:5], ids[15:]]
    for at in range(5):
        belt = [ids[5 + (2 * at + step) % 10] for step in range(4)]
        faces.append([ids[at], *belt[:3], ids[(at + 1) % 5]])
        faces.append([ids[15 + at], *belt[1:], ids[15 + (at + 1) % 5]])
    return [len(faces), *(value for face in faces for value in [len(face), *face])]


def add_cell(mesh: Any, kind: int, ids: list[int]) -> None:
    listed = core.vtkIdList()
    for value in dodecahedron(ids) if kind == model.VTK_POLYHEDRON else ids:
        listed.InsertNextId(value)
    mesh.InsertNextCell(kind, listed)


def named(name: str, values: Any) -> Any:
    array = convert.numpy_to_vtk(values, deep=True)
    array.SetName(name)
    return array


def points_of(coordinates: Any) -> Any:
    points = core.vtkPoints()
    points.SetData(named("Points", coordinates))
    return points


def make(mesh: Any, kinds: list[int], seed: int = 0) -> Any:
    """Fills a mesh with cells on random points, and with arrays of many types."""
    random = np.random.default_rng(seed)
    # Eighths survive VTK's short text.
    mesh.SetPoints(points_of(random.integers(-99, 99, (POINTS, 3)) / 8))
    mesh.Allocate(1)
    # Polygonal data keeps its cells by kind.
    for kind in sorted(kinds * 3) if mesh.IsA("vtkPolyData") else kinds * 3:
        add_cell(mesh, kind, random.choice(POINTS, KINDS[kind], replace=False).tolist())

    def array(name: str, dtype: str, *shape: int) -> Any:
        low = 0 if dtype.startswith("u") else -99
        return named(name, random.integers(low, 99, shape).astype(dtype))

    data = mesh.GetPointData()
    data.SetScalars(array("heat flux, 100%", "f4", POINTS))
    data.SetVectors(array("flow", "f8", POINTS, 3))
    data.GetVectors().GetRange(-1)  # Leaves metadata behind the array.
    data.SetTensors(array("stress", "f4", POINTS, 9))
    for dtype in ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]:
        data.AddArray(array(dtype, dtype, POINTS, 2))
    mesh.GetCellData().SetScalars(array("of cells", "i4", mesh.GetNumberOfCells()))
    mesh.GetCellData().SetVectors(array("flow", "f4", mesh.GetNumberOfCells(), 3))
    words = core.vtkStringArray()
    words.SetName("title")
    for word in ["two words", "", "long " * 30]:
        words.InsertNextValue(word)
    mesh.GetFieldData().AddArray(words)
    return mesh


def save(writer: Any, mesh: Any, path: Path) -> None:
    if isinstance(mesh, Pieces):
        writer.SetInputConnection(mesh.GetOutputPort())
    else:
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


class Pieces(VTKPythonAlgorithmBase):
    """Gives a writer the piece of a mesh that it asks for, or a grid's points in an extent."""

    def __init__(self, piece: Any, extent: list[int] | None = None) -> None:
        kind = piece(extent or 0).GetClassName()
        base: Any = super()
        base.__init__(nInputPorts=0, outputType=kind)
        self.piece, self.extent = piece, extent

    def RequestInformation(self, request: Any, inputs: Any, outputs: Any) -> int:
        info = outputs.GetInformationObject(0)
        if self.extent:
            info.Set(PIPELINE.WHOLE_EXTENT(), self.extent, 6)
        info.Set(
            self.CAN_PRODUCE_SUB_EXTENT() if self.extent else self.CAN_HANDLE_PIECE_REQUEST(), 1
        )
        return 1

    def RequestData(self, request: Any, inputs: Any, outputs: Any) -> int:
        info = outputs.GetInformationObject(0)
        key = PIPELINE.UPDATE_EXTENT() if self.extent else PIPELINE.UPDATE_PIECE_NUMBER()
        model.vtkDataObject.GetData(info).ShallowCopy(self.piece(info.Get(key)))
        return 1


def make_grid(kind: str, extent: Any) -> Any:
    """A grid whose points and values depend on their indices alone."""
    grid = getattr(model, f"vtk{kind}")()
    grid.SetExtent(extent)
    axes = [np.arange(extent[at], extent[at + 1] + 1.0) for at in (0, 2, 4)]

    def indices(axes: list[Any]) -> Any:
        return np.stack(np.meshgrid(*axes[::-1], indexing="ij")[::-1], -1).reshape(-1, 3)

    if kind == "ImageData":
        grid.SetOrigin(1, -2, 0.5)
        grid.SetSpacing(0.5, 2, 0.25)
    elif kind == "RectilinearGrid":
        for name, axis in zip("XYZ", axes, strict=True):
            getattr(grid, f"Set{name}Coordinates")(named(name, (axis**3 / 8).astype("f4")))
    else:
        grid.SetPoints(points_of(indices(axes) + indices(axes)[:, ::-1] ** 2 / 8))
    grid.GetPointData().AddArray(named("index", indices(axes).astype("i2")))
    cells = indices([axis[: max(len(axis) - 1, 1)] for axis in axes])
    grid.GetCellData().AddArray(named("code", cells @ [1, 10, 100]))
    return grid


def shapes(folder: Path) -> None:
    def keep(writer: Any, source: Any, name: str, reader: Any) -> None:
        save(writer, source, folder / name)
        (folder / f"{name}.json").write_text(json.dumps(load(reader, folder / name)))

    def keep_pieces(kind: str, suffix: str, source: Any, count: int) -> None:
        for module, prefix in [(xml, ""), (parallel, "P")]:
            writer = getattr(module, f"vtkXML{prefix}{kind}Writer")()
            writer.SetNumberOfPieces(count)
            if prefix:
                writer.SetEndPiece(count - 1)
            reader = getattr(xml, f"vtkXML{prefix}{kind}Reader")()
            keep(writer, source, f"pieces.{prefix.lower()}{suffix}", reader)

    for kind, suffix, kinds in [
        ("UnstructuredGrid", "vtu", [10, 42, 12]),
        ("PolyData", "vtp", [1, 4, 5, 9]),
    ]:
        empty = getattr(model, f"vtk{kind}")
        meshes = [
            make(empty(), kinds, 1),
            empty(),
            make(empty(), kinds[1:], 2),
            make(empty(), kinds, 3),
        ]
        keep_pieces(kind, suffix, Pieces(meshes.__getitem__), len(meshes))

    # VTK 9.7 forgets to shift the ids in the faces of a later piece, unless it has its own file.
    (folder / "pieces.vtu.json").write_text((folder / "pieces.pvtu.json").read_text())

    whole = [-2, 5, 1, 5, 3, 8]
    for kind, suffix in [
        ("ImageData", "vti"),
        ("RectilinearGrid", "vtr"),
        ("StructuredGrid", "vts"),
    ]:
        keep_pieces(kind, suffix, Pieces(functools.partial(make_grid, kind), whole), 5)
        for at, extent in enumerate([whole, [0, 3, 2, 2, 0, 4], [0, 0, 0, 6, 0, 0]]):
            grid = make_grid(kind, extent)
            for file_type in [1, 2]:
                writer = legacy.vtkDataSetWriter()
                writer.SetFileType(file_type)
                keep(writer, grid, f"{suffix}{at}_{file_type}.vtk", legacy.vtkDataSetReader())
            if kind == "ImageData":
                grid.SetDirectionMatrix(0, 1, 0, 0, 0, -1, -1, 0, 0)
            writer, reader = (getattr(xml, f"vtkXML{kind}{job}")() for job in ["Writer", "Reader"])
            keep(writer, grid, f"{at}.{suffix}", reader)

    # Arrays so long that ranks seek in their base64.
    mesh = make(model.vtkUnstructuredGrid(), [10])
    noise = np.random.default_rng(0).integers(0, 256, (POINTS, 251), "u1")
    mesh.GetPointData().AddArray(named("noise", noise))
    for mode, codec in itertools.product(["Binary", "Appended"], ["None", "ZLib"]):
        long: Any = xml.vtkXMLUnstructuredGridWriter()
        getattr(long, f"SetDataModeTo{mode}")()
        getattr(long, f"SetCompressorTypeTo{codec}")()
        keep(long, mesh, f"{mode}_{codec}.vtu", xml.vtkXMLUnstructuredGridReader())

    two = model.vtkUnstructuredGrid()
    two.SetPoints(points_of(np.arange(120.0).reshape(40, 3)))
    two.Allocate(2)
    for first in [0, 20]:
        add_cell(two, model.VTK_POLYHEDRON, list(range(first, first + 20)))
    reader = xml.vtkXMLUnstructuredGridReader()
    keep(xml.vtkXMLUnstructuredGridWriter(), two, "dodecahedra.vtu", reader)


def large(folder: Path) -> None:
    points = np.random.default_rng(0).random((800_008, 3), "f4")
    points[[0, -1]] = [[-1, -2, -3], [4, 5, 6]]

    def cloud(points: Any) -> Any:
        mesh, cells = model.vtkUnstructuredGrid(), model.vtkCellArray()
        mesh.SetPoints(points_of(points))
        cells.SetData(1, convert.numpy_to_vtkIdTypeArray(np.arange(len(points)), deep=True))
        mesh.SetCells(model.VTK_VERTEX, cells)
        return mesh

    writers: list[Any] = [xml.vtkXMLUnstructuredGridWriter() for _ in range(3)]
    writers += [legacy.vtkUnstructuredGridWriter()]
    writers[1].SetDataModeToBinary()
    writers[2].SetCompressorTypeToNone()
    writers[3].SetFileTypeToBinary()
    names = ["default.vtu", "inline.vtu", "plain.vtu", "a.vtk"]
    for writer, name in zip(writers, names, strict=True):
        save(writer, cloud(points), folder / name)
    writer = parallel.vtkXMLPUnstructuredGridWriter()
    writer.SetNumberOfPieces(7)
    writer.SetEndPiece(6)
    writer.SetUseSubdirectory(True)
    save(writer, Pieces(lambda at: cloud(np.array_split(points, 7)[at])), folder / "pieces.pvtu")
    (folder / "pieces.pvtu").rename(folder / "a.pvtu")


def ids(cell: Any) -> list[int]:
    return [cell.GetPointId(at) for at in range(cell.GetNumberOfPoints())]


def sides(cell: Any) -> list[tuple[int, int]]:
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
    points = np.array([mesh.GetPoint(at) for at in range(mesh.GetNumberOfPoints())])
    edges: set[tuple[int, int]] = set()
    faces, centers = [], []
    for cell in map(mesh.GetCell, range(mesh.GetNumberOfCells())):
        centers += points[sorted(ids(cell))].mean(axis=0).tolist()
        for a, b in sides(cell):
            edges |= {(a, b), (b, a)}
        if cell.GetCellType() == model.VTK_POLYHEDRON:
            faces.append([ids(cell.GetFace(at)) for at in range(cell.GetNumberOfFaces())])

    def fields(data: Any) -> dict[str, Any]:
        arrays = map(data.GetArray, range(data.GetNumberOfArrays()))
        return {a.GetName(): convert.vtk_to_numpy(a).astype(float).ravel().tolist() for a in arrays}

    return {
        "points": points.ravel().tolist(),
        "fields": fields(mesh.GetPointData()),
        "cell_fields": fields(mesh.GetCellData()),
        "kinds": [mesh.GetCellType(at) for at in range(mesh.GetNumberOfCells())],
        "faces": faces,
        "centers": centers,
        "edges": sorted(edges),
    }


def load(reader: Any, path: Path) -> dict[str, Any]:
    reader.SetFileName(str(path))
    reader.Update()
    return describe(reader.GetOutput())


def read(path: Path) -> None:
    print(json.dumps(load(xml.vtkXMLUnstructuredGridReader(), path)))


if __name__ == "__main__":
    {"write": write, "read": read, "shapes": shapes, "large": large}[sys.argv[1]](Path(sys.argv[2]))
