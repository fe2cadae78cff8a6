"""Importing another project's unedited source where it lacks CUDA or some of its packages.

Every change is confined to that project's modules: no stand-in enters `sys.modules`, PyTorch is not
patched, and nothing is written to its folder.
"""

import ast
import builtins
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any, NoReturn

import torch

from braze import settings
from braze.errors import StateError


@dataclass(frozen=True)
class Adaptation:
    """What changes for the modules of one project."""

    optional: Mapping[str, str]
    """Packages that may be absent until they are called, each with advice for that case."""
    substitutes: Mapping[str, object] = field(default_factory=dict)
    """What an absent package holds all the same, by full name."""
    cuda_packages: tuple[str, ...] = ()
    """The subpackages in which, on the CPU, "cuda" and `.cuda()` mean the CPU."""
    cpu_patches: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)
    """On the CPU, each is called with the module of its name, once that has run."""


def runs_on_cpu() -> bool:
    """Whether code written for CUDA goes to the CPU: there is no CUDA, or Braze is set to "cpu"."""
    return settings.current().device.startswith("cpu") or not torch.cuda.is_available()


def is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


class AdaptingLoader(SourceFileLoader):
    """Loads one source file under an `Adaptation`."""

    def __init__(self, fullname: str, path: str, adaptation: Adaptation) -> None:
        super().__init__(fullname, path)
        self._adaptation = adaptation

    def get_code(self, fullname: str) -> CodeType:
        # Past the bytecode cache, which an import without Braze would read too.
        with warnings.catch_warnings(action="ignore"):  # Escapes in docstrings, at every start.
            tree = ast.parse(self.get_data(self.path), self.path)
        packages = tuple(f"{name}." for name in self._adaptation.cuda_packages)
        if f"{fullname}.".startswith(packages) and runs_on_cpu():
            tree = _CudaToCpu().visit(tree)
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)
        if (patch := self._adaptation.cpu_patches.get(self.name)) and runs_on_cpu():
            patch(module)

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> object:
        package = name.partition(".")[0]
        if not level and package in self._adaptation.optional and not is_installed(package):
            return _Absent(name if fromlist else package, self._adaptation)
        return builtins.__import__(name, globals, locals, fromlist, level)


class _CudaToCpu(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and node.value == "cuda":
            node.value = "cpu"
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            node.func.attr, node.args, node.keywords = "cpu", [], []
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        return node  # `device.type == "cuda"` must stay false.


class _Absent:
    """A name in a package that is not installed. It can be imported and annotated with."""

    def __init__(self, name: str, adaptation: Adaptation) -> None:
        self._name, self._adaptation = name, adaptation

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        name = f"{self._name}.{attribute}"
        return self._adaptation.substitutes.get(name) or _Absent(name, self._adaptation)

    def __call__(self, *_: object, **__: object) -> NoReturn:
        package = self._name.partition(".")[0]
        advice = self._adaptation.optional[package]
        raise StateError(f"{self._name} needs {package}, which is not installed. {advice}")
