from os import PathLike
from typing import Any, TypeAlias, final

from ._calls import Arguments

__all__ = [
    "Array",
    "Graph",
    "Job",
    "Pullback",
    "SearchIndex",
    "bisect",
    "farthest_points",
    "lookup",
    "metis",
    "read",
    "search",
    "signed_distance",
]

_Outputs: TypeAlias = tuple[list[Array], Pullback | None]

@final
class Job:
    def __new__(cls, ranks: bool | None, gpu: int | None) -> Job: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def stream(self) -> int | None: ...
    @property
    def gpu(self) -> int | None: ...
    def is_running(self) -> bool: ...
    def refuse(self, reason: str) -> None: ...
    def finish(self, seconds: int | None) -> None: ...

@final
class Array:
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Pullback:
    @property
    def differentiable(self) -> list[int]: ...
    def backward(self, arguments: Arguments) -> tuple[list[Array], list[int]]: ...

@final
class SearchIndex:
    def __new__(cls, arguments: Arguments, options: dict[str, Any]) -> SearchIndex: ...
    def search(self, arguments: Arguments, goal: int | float) -> _Outputs: ...

@final
class Graph:
    @staticmethod
    def build(arguments: Arguments, nodes: int | None) -> tuple[list[Array], Graph]: ...
    def with_halo(self, arguments: Arguments) -> _Outputs: ...
    def lookup(self, arguments: Arguments) -> _Outputs: ...

def search(
    arguments: Arguments, goal: int | float, options: dict[str, Any], is_self: bool
) -> _Outputs: ...
def signed_distance(arguments: Arguments) -> _Outputs: ...
def farthest_points(arguments: Arguments, count: int, first: int | None) -> _Outputs: ...
def bisect(arguments: Arguments, parts: int | None) -> _Outputs: ...
def metis(arguments: Arguments, nodes: int, parts: int | None) -> _Outputs: ...
def lookup(arguments: Arguments) -> _Outputs: ...
def read(
    arguments: Arguments,
    path: str | PathLike[str],
    field: str | None,
    kind: str,
    columns: list[str] | None,
    nodes: int | None,
) -> tuple[list[Array], list[str]]: ...
