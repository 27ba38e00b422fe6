"""Opaque objects that pass through a model, and the paged KV cache, which is one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from flambeau import _runtime
from flambeau._errors import InputError

if TYPE_CHECKING:
    from flambeau import _compiler

Kind = TypeVar("Kind", bound="Object")

_classes: dict[str, type[Object]] = {}


class Object:
    """An opaque object, which only C functions look inside. Subclass it for each type of yours.

    In C, its type is the name of the class, or is set by `class Mine(Object, name="...")`. An
    instance comes from a method that returns one, and is destroyed with its last reference.
    """

    type_name: ClassVar[str] = ""
    _native: _runtime.Object | None = None
    _traced: _compiler.Tensor | None = None

    def __init_subclass__(cls, name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass inherits its parent's type name, unless it is given its own.
        if name or not cls.type_name:
            cls.type_name = name or cls.__name__
            _classes[cls.type_name] = cls

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Object) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return self._identity()

    def _identity(self) -> int:
        return self._native.address if self._native else id(self)

    def _handle(self) -> _runtime.Object:
        if self._native is None:
            raise InputError(f"this {type(self).__name__} did not come from a compiled model")
        return self._native


def traced(kind: type[Kind], value: _compiler.Tensor) -> Kind:
    """A placeholder for an object of type `kind` while a method is traced."""
    made = object.__new__(kind)
    made._traced = value
    return made


def wrap(native: _runtime.Object) -> Object:
    made = object.__new__(_classes.get(native.type, Object))
    made._native = native
    return made


class PagedCache(Object, name="flambeau.PagedCache"):
    """The keys and values of many sequences, in pages of `PAGE_TOKENS` tokens of every layer.

    `heads` is the number of KV heads, and `width` is head_dim. With a sliding `window`, a sequence
    keeps only the pages that its last `window` tokens need. Memory is taken as pages are first
    used. An error changes no sequence.
    """

    PAGE_TOKENS = _runtime.PAGE_TOKENS

    def __init__(
        self,
        layers: int,
        heads: int,
        width: int,
        pages: int,
        *,
        window: int | None = None,
        dtype: str = "float32",
    ) -> None:
        self._native = _runtime.cache_create(layers, heads, width, pages, window or 0, dtype)

    def add(self) -> int:
        """Starts an empty sequence, and returns its id."""
        return _runtime.cache_add(self._handle())

    def fork(self, sequence: int) -> int:
        """Starts a copy of a sequence. The two share their pages, copy-on-write."""
        return _runtime.cache_fork(self._handle(), sequence)

    def remove(self, sequence: int) -> None:
        _runtime.cache_remove(self._handle(), sequence)

    def roll_back(self, sequence: int, tokens: int) -> None:
        """Removes the last tokens. Even with a window, the last step's can always be removed."""
        _runtime.cache_roll_back(self._handle(), sequence, tokens)

    def length(self, sequence: int) -> int:
        return _runtime.cache_length(self._handle(), sequence)

    @property
    def free_pages(self) -> int:
        return _runtime.cache_free_pages(self._handle())
