"""Registers `torch.ops.tilewright` once the program has imported torch, without importing it."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _register() -> None:
    # A torch that cannot take the operators must break neither import. An explicit
    # `import tilewright.torch` says what is wrong.
    with contextlib.suppress(Exception):
        importlib.import_module("tilewright.torch")


class _Loader:
    """Stands in for torch's loader until torch starts to run, so torch never sees it."""

    def __init__(self, loader: Any, finder: "_Finder") -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._finder.waiting = False
        _register()


class _Finder:
    """An import hook that stays in `sys.meta_path`, as removing it could disturb other threads."""

    waiting = True

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or not self.waiting:
            return None
        self.waiting = False  # Another hook of this kind may search the whole list again.
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.waiting = True
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)
        return spec  # type: ignore[no-any-return]


def register_with_torch() -> None:
    """Registers the operators now if torch is loaded, and otherwise when it is imported."""
    if sys.modules.get("torch") is not None:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())
