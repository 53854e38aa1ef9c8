"""NumPy, zarr-python, h5py, netCDF4 and pypcd4, as the other side of the tests of array files.

`LIBRARY FOLDER` saves files with that library's defaults and common options. Beside each goes a
`.json` of the arrays that the library reads back. `large FOLDER` saves one big array in many ways.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import h5py
import netCDF4
import numcodecs
import numpy as np
import pypcd4
import zarr
import zarr.codecs

RANDOM = np.random.default_rng(0)
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">f4", ">i2"]


def values(dtype: str, *shape: int) -> Any:
    kind = np.dtype(dtype).kind
    drawn = RANDOM.integers(0 if kind in "ub" else -99, 2 if kind == "b" else 99, shape)
    return np.asarray(drawn / 7 if kind == "f" else drawn).astype(dtype)


def assortment() -> dict[str, Any]:
    arrays = {f"type{at}": values(dtype, 23, 2) for at, dtype in enumerate(DTYPES)}
    shapes = {"points": (301, 3), "cube": (11, 6, 5), "one": (1, 4), "none": (0, 3), "scalar": ()}
    return arrays | {name: values("f4", *shape) for name, shape in shapes.items()}


def expect(path: Path, arrays: dict[str, Any], notes: tuple[str, ...] = ()) -> None:
    """`notes` has a part of each note that the file must get."""

    def describe(array: Any) -> dict[str, Any]:
        bits = np.asarray(array).astype("f8").ravel().view("u8").tolist()
        return {"dims": np.shape(array), "dtype": array.dtype.str[1:], "bits": bits}

    described = {name: describe(array) for name, array in arrays.items()}
    Path(f"{path}.json").write_text(json.dumps({"arrays": described, "notes": notes}))


def write_numpy(folder: Path) -> None:
    arrays: dict[str, Any] = assortment() | {
        "columns": np.asfortranarray(values("f8", 30_000, 2, 2))
    }
    for save in [np.savez, np.savez_compressed]:
        path = folder / f"{save.__name__}.npz"
        save(path, words=np.array(["a", "b"]), waves=np.ones(2, "c8"), **arrays)
        expect(path, arrays, ('"words" is left out', '"waves" is left out: the complex'))
        save(folder / f"small_{path.name}", arrays["cube"])
        expect(folder / f"small_{path.name}", {"arr_0": arrays["cube"]})


def write_pcd(folder: Path) -> None:
    columns = {name: values("i2", 9_001) / np.float32(8) for name in "xyz"}
    columns |= {"ring": values("u2", 9_001), "time": values("i4", 9_001) / 4}
    types = [column.dtype.type for column in columns.values()]
    cloud = pypcd4.PointCloud.from_points(list(columns.values()), list(columns), types)
    for encoding in ["ascii", "binary", "binary_compressed"]:
        cloud.save(folder / f"{encoding}.pcd", pypcd4.Encoding(encoding))
        points = np.stack([columns[name] for name in "xyz"], axis=1)
        fields = {name: columns[name] for name in ["ring", "time"]}
        expect(folder / f"{encoding}.pcd", {"": points} | fields)


def write_zarr(folder: Path) -> None:
    codecs: Any = zarr.codecs
    small: dict[str, Any] = {"chunks": (16, 2)}
    options: dict[Any, dict[str, dict[str, Any]]] = {
        2: {
            "blosc": {"compressors": numcodecs.Blosc()},
            "bits": {"compressors": numcodecs.Blosc("zstd", shuffle=2)},
            "zlib": {"compressors": numcodecs.Zlib(), "filters": numcodecs.Shuffle(4)},
            "gzip": {"compressors": numcodecs.GZip()},
            "columns": {"order": "F"},
            "nested": {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
        },
        3: {
            "blosc": {"compressors": codecs.BloscCodec()},
            "gzip": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
            "shards": {"shards": (64, 4)},
            "columns": {"filters": codecs.TransposeCodec(order=(1, 0))},
        },
    }
    for version, variants in options.items():
        path = folder / f"group{version}.zarr"
        group = zarr.open_group(path, mode="w", zarr_format=version)
        for name, array in assortment().items():
            group.create_array(name, shape=array.shape, dtype=array.dtype)[...] = array
        for name, option in (variants | {"plain": {"compressors": None}}).items():
            group.create_array(f"a b/{name}", data=values("f4", 101, 3), **small, **option)
        group.create_array("tall", data=values("i1", 7, 5, 4, 3), chunks=(4, 2, 3, 3))
        sparse = group.create_array("sparse", shape=(99, 2), dtype="f4", fill_value=np.nan, **small)
        sparse[40:45] = 1
        group["type3"].attrs["scale_factor"] = 0.5
        members: Any = group.members(max_depth=None)
        arrays = {name: found[...] for name, found in members if isinstance(found, zarr.Array)}
        group.create_array("words", shape=(2,), dtype=str)[:] = ["a", "b"]
        zarr.consolidate_metadata(path)
        expect(path, arrays, ('"words" is left out', 'not applied to "type3"'))

        path, array = folder / f"array{version}.zarr", values("f8", 50, 3)
        zarr.save_array(path, array, zarr_format=version)
        expect(path, {"": array})


def write_h5py(folder: Path) -> None:
    options: dict[str, dict[str, Any]] = {
        "chunks": {"chunks": True},
        "gzip": {"compression": "gzip"},
        "shuffle": {"compression": "gzip", "shuffle": True, "fletcher32": True, "chunks": (16, 2)},
        "lzf": {"compression": "lzf", "shuffle": True},
        "szip": {"compression": "szip"},
        "growing": {"maxshape": (None, 3), "chunks": (8, 3)},
        "growing twice": {"maxshape": (None, None), "chunks": (8, 2)},
        "rounded": {"scaleoffset": 2},
    }
    for version in ["earliest", "latest"]:
        path = folder / f"{version}.h5"
        with h5py.File(path, "w", libver=version) as file:
            file.update(assortment())
            for name, option in options.items():
                file.create_dataset(f"a b/c/{name}", data=values("f4", 1001, 3), **option)
            file.create_dataset("sparse", (99, 2), "i4", chunks=(16, 2), fillvalue=7)[40:45] = 1
            file.create_dataset("tall", data=values(">u2", 7, 5, 4, 3), chunks=(7, 5, 3, 2))
            file.create_dataset("unwritten", (5,), "f8", fillvalue=2.5)
            file["type3"].attrs["scale_factor"] = 0.5
        with h5py.File(path, "a", libver=version) as file:
            names: list[str] = []
            file.visit(names.append)
            file["link"] = h5py.SoftLink("/cube")
            found = {name: file[name] for name in [*names, "link"]}
            arrays = {name: it[...] for name, it in found.items() if isinstance(it, h5py.Dataset)}
            file["words"] = ["a", "b"]
            file["records"] = np.zeros(2, [("x", "f4"), ("y", "f4")])
            file["nothing"] = h5py.Empty("f4")
            file["a b/loop"] = file["a b"]
            file["far"] = h5py.ExternalLink("other.h5", "/x")
            layout = h5py.VirtualLayout((1, 4), "f4")
            layout[:] = h5py.VirtualSource(file["one"])
            file.create_group("views").create_virtual_dataset("one", layout)
            brain = h5py.h5t.IEEE_F32LE.copy()
            brain.set_fields(15, 7, 8, 0, 7)
            brain.set_size(2)
            file.create_dataset("brain", (2,), h5py.Datatype(brain))
        lost = ["words", "records", "nothing", "a b/loop", "brain"]
        notes = [f'"{name}" is left out' for name in lost]
        notes += ['"views" is left out: virtual', '"other.h5"', 'not applied to "type3"']
        expect(path, arrays, tuple(notes))

        path, array = folder / f"small_{version}.h5", values("f4", 40, 3)
        with h5py.File(path, "w", libver=version) as file:
            file.create_dataset("a/b", data=array, **options["shuffle"])
        expect(path, {"a/b": array})


def write_netcdf(folder: Path) -> None:
    forms: list[Any] = ["NETCDF4", "NETCDF4_CLASSIC"]
    for form in forms:
        path = folder / f"{form}.nc"
        with netCDF4.Dataset(path, "w", format=form) as file:
            fill_netcdf(file, is_classic=form != "NETCDF4")
        with netCDF4.Dataset(path) as file:
            groups = [file, *file.groups.values()]
            found = {f"{g.path}/{n}".lstrip("/"): v for g in groups for n, v in g.variables.items()}
            arrays: dict[str, Any] = {
                name: np.ma.asarray(variable[...]) for name, variable in found.items()
            }
        del arrays["words"]
        for name, array in arrays.items():
            arrays[name] = array.filled(np.nan) if array.dtype.kind == "f" else array.data
        expect(
            path,
            arrays,
            ('"words" is left out', 'as stored in "counts"', '"unpacked range:valid_range"'),
        )


def fill_netcdf(file: Any, is_classic: bool) -> None:
    for name, size in {"time": None, "node": 101, "axis": 3}.items():
        file.createDimension(name, size)

    def add(name: str, dtype: str, attributes: dict[str, Any], **options: Any) -> None:
        variable = file.createVariable(name, dtype, ("node", "axis"), **options)
        variable[:90] = values(dtype, 90, 3)
        variable.setncatts(attributes)

    single: Any = np.float32
    add("points", "f4", {})
    add("zipped", "f8", {}, zlib=True)
    add("chunks", "f4", {}, zlib=True, fletcher32=True, chunksizes=(16, 2))
    add("big", ">f4", {}, endian="big")
    add("filled", "f4", {"missing_value": single([1, 2])}, fill_value=-3)
    add("ranged", "f8", {"valid_range": [-5.0, 5.0]})
    add("positive", "f4", {"valid_min": single(0)})
    add("counts", "i4", {}, fill_value=-1)
    add("packed", "i2", {"scale_factor": 0.1, "add_offset": 273.15}, fill_value=-99, zlib=True)
    add("narrow", "i2", {"scale_factor": single(0.1), "add_offset": single(273.15)})
    add("wide", "i4", {"scale_factor": single(0.1)})
    add("unsigned", "i1", {"_Unsigned": "true", "scale_factor": single(0.5)}, fill_value=-1)
    add("unpacked range", "i2", {"scale_factor": 0.5, "valid_range": single([0.5, 9.5])})
    add("bytes", "i1", {"add_offset": 0.5})
    file.createVariable("time", "f8", ("time",))[:] = np.arange(4)
    file.createVariable("series", "f4", ("time", "node"))[:] = values("f4", 7, 101)
    file.createVariable("axis", "f4", ("node",))[:] = values("f4", 101)
    file.createVariable("scalar", "f8", ())[...] = 2.5
    file.createVariable("words", "S1", ("axis",))
    if not is_classic:
        add("flow/speed", "u2", {})
        file.createVariable("flow/late", "f4", ("time",))[:2] = [1, 2]


def write_large(folder: Path) -> None:
    points: Any = RANDOM.random((2_000_003, 3), "f4")
    points[[0, -1]] = [[-1, -2, -3], [4, 5, 6]]
    np.savez(folder / "a.npz", points=points)
    zarr.save_array(folder / "2.zarr", points, zarr_format=2)
    zarr.save_array(folder / "3.zarr", points)
    zarr.create_array(folder / "shards.zarr", data=points, chunks=(2**16, 3), shards=(2**20, 3))
    for name, option in {"plain": {}, "gzip": {"compression": "gzip", "shuffle": True}}.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("points", data=points, **option)
    options: dict[str, Any] = {"plain": {}, "zlib": {"zlib": True}}
    for name, option in options.items():
        with netCDF4.Dataset(folder / f"{name}.nc", "w") as file:
            dims = [file.createDimension(f"d{size}", size) for size in points.shape]
            file.createVariable("points", "f4", dims, **option)[:] = points
    columns = pypcd4.PointCloud.from_xyz_points(points)
    columns.save(folder / "a.pcd", pypcd4.Encoding.BINARY)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[f"write_{sys.argv[1]}"](Path(sys.argv[2]))
