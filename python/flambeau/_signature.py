"""Converts between a call's nested Python values and the flat tensors of the runtime.

docs/artifact.md describes the trees that are read here.
"""

from __future__ import annotations

import collections
import functools
import json
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flambeau import _runtime, _static
from flambeau._errors import InputError
from flambeau._objects import Object, wrap

Tree = dict[str, Any]


class Record(dict[str, Any]):
    """Stands in for a result of a custom class. Read its fields by key, attribute or position."""

    def __init__(self, fields: Any = (), unset: Sequence[str] = ()) -> None:
        super().__init__(fields)
        self.__unset = unset  # The fields that are None. PyTorch's trees leave those out.

    def __getattribute__(self, name: str) -> Any:
        """A field hides a `dict` method of the same name, such as `values`."""
        if name in self:
            return self[name]
        if name in super().__getattribute__("__dict__").get("_Record__unset", ()):
            return None
        return super().__getattribute__(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(super().values())[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (list(super().items()), self.__unset)


class Signature:
    def __init__(self, function: _runtime.Function, position: int) -> None:
        self.position, self._written = position, function.written
        text = function.structure
        structure = json.loads(text, strict=False) if text else _flat(function)
        positional, keywords = structure["inputs"]["items"]
        count = len(positional["items"])
        names = structure["names"][:count] or [f"argument {i}" for i in range(count)]
        self._names: list[str] = [*names, *keywords["keys"]]
        self._inputs: list[Tree] = [*positional["items"], *keywords["items"]]
        self._most_positional = count
        self._outputs: Tree = structure["outputs"]
        self._depends_on: list[str] = structure.get("depends_on", [])

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], bool]:
        """Returns the arrays for the runtime, and whether the results should be NumPy arrays."""
        if kwargs or not len(args) == len(self._names) == self._most_positional:
            args = self._bind(args, kwargs)
        call = _Arrays(self._depends_on)
        for tree, value, name in zip(self._inputs, args, self._names, strict=True):
            call.add(tree, value, name)
        for position, name in call.copied:
            if self._written[position]:
                raise InputError(
                    f"input '{name}': the model writes to it, but it is a conjugated or negated "
                    "view; pass a clone"
                )
        return call.arrays, not call.has_torch and (call.has_numpy or not sys.modules.get("torch"))

    def nest(self, results: list[Any], as_numpy: bool) -> Any:
        if not as_numpy:
            results = [x if isinstance(x, _runtime.Object) else _to_torch(x) for x in results]
        return _build(self._outputs, iter(results))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(args) :]
        keywords = self._names[self._most_positional :]
        if len(args) > self._most_positional or kwargs.keys() != set(rest):
            expected = [*self._names[: self._most_positional], *(f"{name}=" for name in keywords)]
            given = [f"{len(args)} positional", *(f"{name}=" for name in kwargs)]
            raise InputError(
                f"expected the arguments ({', '.join(expected)}), got {', '.join(given)}"
            )
        if "keyword_order" in self._depends_on and [x for x in kwargs if x in keywords] != keywords:
            raise InputError(f"expected the keywords in the order {keywords}, which the model uses")
        return (*args, *(kwargs[name] for name in rest))


class _Arrays:
    """Collects the leaves of one call."""

    __slots__ = ("arrays", "copied", "depends_on", "has_numpy", "has_torch", "paths")

    def __init__(self, depends_on: list[str]) -> None:
        self.depends_on = depends_on
        self.paths: dict[int, str] = {}  # Each tensor's path, by its `id`.
        self.arrays: list[Any] = []
        self.copied: list[tuple[int, str]] = []  # Conjugated or negated views: (position, name).
        self.has_numpy = self.has_torch = False

    def add(self, tree: Tree, value: Any, path: str) -> None:
        kind = tree["kind"]
        if self.depends_on:
            self._check_as_exported(tree, value, path)
        if kind == "tensor":
            self.arrays.append(self._array(value, path))
        elif kind == "number":
            self.arrays.append(_number(value, path))
        elif kind == "literal":
            fixed = tree["value"]
            if type(value) is not type(fixed) or repr(value) != repr(fixed):
                raise InputError(f"input '{path}': expected {fixed!r}, as exported, got {value!r}")
        else:
            for item, (key, child) in zip(tree["items"], _children(tree, value, path), strict=True):
                self.add(item, child, f"{path}[{key!r}]")

    def _check_as_exported(self, tree: Tree, value: Any, path: str) -> None:
        """Refuses a call for which the module would not do what its export does."""
        if tree["kind"] == "tensor" and "identity" in self.depends_on:
            first = self.paths.setdefault(id(value), path)
            if first != path:
                raise InputError(
                    f"input '{path}': it is the tensor '{first}' too, and the module tests for "
                    "that, which an export does not record"
                )
        is_ordered = isinstance(value, Mapping) and "dict_order" in self.depends_on
        if is_ordered and set(value) == set(tree.get("keys", ())) and list(value) != tree["keys"]:
            raise InputError(
                f"input '{path}': expected the keys in the order {tree['keys']}, since the module "
                f"goes through them in order, got {list(value)}"
            )

    def _array(self, value: Any, path: str) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            self.has_torch = True
            if value.is_neg() or value.is_conj():
                self.copied.append((len(self.arrays), path))
                value = value.resolve_conj().resolve_neg()
            try:
                return torch._C._to_dlpack(value)
            except (RuntimeError, BufferError) as error:
                raise InputError(f"input '{path}': expected a dense tensor: {error}") from None
        if not isinstance(value, np.ndarray | np.generic):
            if isinstance(value, Object):
                return value._handle()
            raise InputError(f"input '{path}': expected a tensor, got {type(value).__name__}")
        self.has_numpy = True
        array = np.asarray(value)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
            array.flags.writeable = False  # A write to the copy would be lost.
        return array


def _to_torch(capsule: Any) -> Any:
    """Copies a CUDA tensor to PyTorch's own memory, since `record_stream` ignores any other."""
    tensor = sys.modules["torch"]._C._from_dlpack(capsule)
    return tensor.clone() if tensor.is_cuda else tensor


def _number(value: Any, path: str) -> Any:
    try:
        if isinstance(value, numbers.Real):
            return np.array(value, np.int64 if isinstance(value, numbers.Integral) else np.float64)
    except OverflowError:
        raise InputError(f"input '{path}': {value} does not fit in 64 bits") from None
    raise InputError(f"input '{path}': expected a number, got {type(value).__name__}")


def _children(tree: Tree, value: Any, path: str) -> list[tuple[Any, Any]]:
    kind, keys, count = tree["kind"], tree["keys"], len(tree["items"])
    if "context" in tree and (parts := _static.split(value)):
        children, context = parts
        if len(children) == count and _static.are_equal(context, tree["context"]):
            return list(zip(keys or range(count), children, strict=True))
        raise InputError(
            f"input '{path}': expected the fields or settings {tree['context']} and {count} "
            f"items, as exported, got {context} and {len(children)}"
        )
    if kind in ("tuple", "list", "namedtuple"):
        # Only a plain sequence may stand in for a class whose static part cannot be seen here.
        is_sequence = (
            type(value) in (tuple, list) if "context" in tree else isinstance(value, tuple | list)
        )
        if is_sequence and len(value) == count:
            if keys and set(getattr(value, "_fields", ())) == set(keys):
                return [(key, getattr(value, key)) for key in keys]
            return list(enumerate(value))
        expected = f"a {kind} of {count} items"
    else:
        for name in _unset_fields(tree):
            is_mapped = isinstance(value, Mapping) and name in set(value)
            if (value[name] if is_mapped else getattr(value, name, None)) is not None:
                raise InputError(f"input '{path}.{name}': expected None, as exported")
        if isinstance(value, Mapping) and set(value) - set(_unset_fields(tree)) == set(keys):
            return [(key, value[key]) for key in keys]
        if kind == "record" and all(isinstance(key, str) and hasattr(value, key) for key in keys):
            return [(key, getattr(value, key)) for key in keys]
        expected = f"a {kind} with the keys {keys}"
    got = type(value).__name__
    if isinstance(value, Mapping | tuple | list):
        got += f" of {list(value) if isinstance(value, Mapping) else len(value)}"
    raise InputError(f"input '{path}': expected {expected}, got {got}")


def _unset_fields(tree: Tree) -> list[str]:
    """A dataclass's context lists the fields that are set, and then those that are None."""
    match json.loads(tree.get("context", "null")):
        case [list(fields), list(unset)] if fields == tree["keys"]:
            return [name for name in unset if isinstance(name, str)]
    return []


def _build(tree: Tree, leaves: Iterator[Any]) -> Any:
    kind = tree["kind"]
    if kind == "tensor":
        leaf = next(leaves)
        return wrap(leaf) if isinstance(leaf, _runtime.Object) else leaf
    if kind == "number":
        return next(leaves).item()
    if kind == "literal":
        return tree["value"]
    items = [_build(item, leaves) for item in tree["items"]]
    if kind in ("dict", "record"):
        fields = zip(tree["keys"], items, strict=True)
        return dict(fields) if kind == "dict" else Record(fields, _unset_fields(tree))
    if kind == "namedtuple":
        return _tuple_maker(tree["name"], tuple(tree["keys"]))(items)
    return items if kind == "list" else tuple(items)


@functools.cache
def _tuple_maker(name: str, fields: tuple[str, ...]) -> Any:
    module, _, short = name.rpartition(".")
    if module == "torch.return_types":
        return getattr(sys.modules.get(module), short, tuple)
    factory: Any = collections.namedtuple
    return factory(short if short.isidentifier() else "Result", fields, rename=True)._make


def _flat(function: _runtime.Function) -> Tree:
    """For a model from text IR: tensors in, and a tensor or a tuple of them out."""

    def tensors(count: int) -> Tree:
        return {"kind": "tuple", "keys": [], "items": [{"kind": "tensor"}] * count}

    return {
        "names": function.inputs,
        "inputs": {"items": [tensors(len(function.inputs)), tensors(0)]},
        "outputs": {"kind": "tensor"}
        if len(function.outputs) == 1
        else tensors(len(function.outputs)),
    }
