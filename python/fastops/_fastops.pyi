from collections.abc import Iterable
from types import ModuleType
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from ._operations import Packed, Selector, Statistic

__all__ = [
    "Layout",
    "MergedLayout",
    "Shortcut",
    "__version__",
    "adopt_torch",
    "common_dims",
    "describe",
    "explain_topk",
    "explain_variance",
    "finish_moments",
    "get_num_threads",
    "instruction_set",
    "is_unwatched",
    "limit_this_thread",
    "masked_variance",
    "merge_moments",
    "moments",
    "set_num_threads",
    "topk",
    "variance",
]

__version__: str

@final
class Layout:
    def __new__(cls, shape: Iterable[int], strides: Iterable[int] | None = None) -> Self: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    def permute(self, order: Iterable[int]) -> Layout: ...
    def coalesce(self) -> Layout: ...
    def merge(self, groups: Iterable[Iterable[int]]) -> MergedLayout: ...
    def __getnewargs__(self) -> tuple[list[int], list[int]]: ...

@final
class MergedLayout:
    @property
    def lengths(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int | None, ...]: ...
    def offset(self, index: Iterable[int]) -> int: ...
    def unravel(self, flat: int) -> tuple[int, ...]: ...
    def ravel(self, index: Iterable[int]) -> int: ...

def common_dims(
    a: Iterable[int], b: Iterable[int]
) -> tuple[list[int], list[list[int]], list[list[int]]] | None: ...

@final
class Shortcut:
    def __new__(cls, general: Any, operations: dict[str, Any], default: Any) -> Self: ...
    def variance(
        self,
        name: str,
        input: Any,
        dim: Any,
        unbiased: Any,
        keepdim: Any,
        correction: Any,
        mask: Any,
        dtype: Any,
        out: Any,
        aliases: dict[str, Any],
        /,
    ) -> Any: ...
    def topk(
        self,
        name: str,
        input: Any,
        k: Any,
        dim: Any,
        largest: Any,
        sorted: Any,
        out: Any,
        aliases: dict[str, Any],
        /,
    ) -> Any: ...

def get_num_threads() -> int: ...
def set_num_threads(n: int) -> None: ...
def limit_this_thread(n: int | None) -> int | None: ...
def instruction_set() -> str: ...
def adopt_torch(torch: ModuleType) -> None: ...
def is_unwatched(tensor: Any) -> bool: ...
def describe(name: str, input: Any) -> tuple[list[int], str]: ...
def variance(statistic: Statistic, input: Any, arguments: Packed, /) -> Any: ...
def masked_variance(
    statistic: Statistic, input: Any, arguments: Packed, /
) -> tuple[Any, NDArray[np.int64]]: ...
def explain_variance(statistic: Statistic, input: Any, arguments: Packed, /) -> dict[str, Any]: ...
def moments(
    statistic: Statistic, input: Any, arguments: Packed, true_is_gap: bool = False, /
) -> NDArray[np.float64]: ...
def merge_moments(
    first: NDArray[np.float64], second: NDArray[np.float64], /
) -> NDArray[np.float64]: ...
def finish_moments(
    statistic: Statistic,
    states: NDArray[np.float64],
    correction: float | None,
    has_gaps: bool,
    dtype: str,
    /,
) -> tuple[NDArray[Any], NDArray[Any] | None, NDArray[np.int64]]: ...
def topk(selector: Selector, input: Any, arguments: Packed, /) -> tuple[Any, Any]: ...
def explain_topk(selector: Selector, input: Any, arguments: Packed, /) -> dict[str, Any]: ...
