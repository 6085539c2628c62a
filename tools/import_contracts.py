"""The project's own contracts for import-linter. pyproject.toml turns them on, and `lint-imports` runs them."""

import ast
import importlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output

ROOT = "guideloom"
_IMPORTS_THE_C_CODE = "guideloom._core.kernels._compiled"  # The graph takes that for an import of its own folder.


class _Rule(Contract):
    """A contract that is broken if it has any complaint."""

    def complaints(self, graph: ImportGraph) -> Iterator[str]:
        raise NotImplementedError

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        complaints = list(self.complaints(graph))
        return ContractCheck(kept=not complaints, metadata={"complaints": complaints})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for complaint in check.metadata["complaints"]:
            output.print_error(complaint)


class FacesOnly(_Rule):
    """A folder's `__init__` is its face. Code outside the folder imports the face, and code inside it never does."""

    def complaints(self, graph: ImportGraph) -> Iterator[str]:
        for importer in sorted(graph.modules):
            for imported in sorted(graph.find_modules_directly_imported_by(importer)):
                folder = imported.rpartition(".")[0]
                is_as_a_user = imported == ROOT and _package_of(importer) == "cli"
                if _is_within(imported, importer) or is_as_a_user or importer == _IMPORTS_THE_C_CODE:
                    continue
                if _is_within(importer, imported):
                    yield f"{importer} imports its own folder {imported}. Import the module that defines the name."
                elif not _is_folder(imported) and not _is_within(importer, folder):
                    yield f"{importer} imports {imported}. Import the name from {folder}."


class PublicNamesOnly(_Rule):
    """Some packages are thin: they use the library as any program would, by the names in a public `__all__`."""

    packages = fields.ListField(subfield=fields.StringField())
    public_modules = fields.ListField(subfield=fields.StringField())

    def complaints(self, graph: ImportGraph) -> Iterator[str]:
        for module in sorted(graph.modules):
            package = f"{ROOT}.{_package_of(module)}"
            if package in self.packages:
                for node, origin, name in _imported_names(module):
                    if _is_within(origin, ROOT) and not _is_within(origin, package) and not self._offers(origin, name):
                        yield f"{_file_of(module)}:{node.lineno} imports {origin}.{name}, which is not a public name."

    def _offers(self, module: str, name: str) -> bool:
        return module in self.public_modules and name in [*importlib.import_module(module).__all__, "__version__"]


class NoPrivateAttributes(_Rule):
    """No package uses an attribute `_name` of another package's objects.

    Types are not known here, so an attribute belongs to the packages that define its name. If several do, only the
    objects' own methods and the files that define the name may use it. `of_libraries` lists, as `module.name`, the
    attributes that a class of ours inherits from another library.
    """

    of_libraries = fields.ListField(subfield=fields.StringField())

    def complaints(self, graph: ImportGraph) -> Iterator[str]:
        trees = {module: _parsed(module) for module in sorted(graph.modules)}
        definers = defaultdict(set)
        for module, tree in trees.items():
            for name in _defined_attributes(tree):
                definers[name].add(module)
        for module, tree in trees.items():
            for node, owner, name in _private_attributes(tree):
                packages = set(map(_package_of, definers[name]))
                others = packages - {_package_of(module)}
                is_own = module in definers[name] or (_is_self(owner) and _package_of(module) in packages)
                if others and not is_own and f"{module}.{name}" not in self.of_libraries:
                    yield f"{_file_of(module)}:{node.lineno} uses {name}, which is private to {sorted(others)}."


def _is_within(module: str, folder: str) -> bool:
    return f"{module}.".startswith(f"{folder}.")


def _package_of(module: str) -> str:
    return module.removeprefix(f"{ROOT}.").partition(".")[0]


def _is_folder(module: str) -> bool:
    return Path(*module.split(".")).is_dir()


def _file_of(module: str) -> Path:
    path = Path(*module.split("."))
    return path / "__init__.py" if _is_folder(module) else path.with_suffix(".py")


def _parsed(module: str) -> ast.Module:
    return ast.parse(_file_of(module).read_bytes())


def _imported_names(module: str) -> Iterator[tuple[ast.stmt, str, str]]:
    """Yield each import's node, module and name. `import a.b` takes every name, which is written `*`."""
    for node in ast.walk(_parsed(module)):
        if isinstance(node, ast.ImportFrom):
            yield from ((node, node.module or "", alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((node, alias.name, "*") for alias in node.names)


def _is_self(node: ast.expr) -> bool:
    return ast.unparse(node) in ("self", "cls", "super()")


def _defined_attributes(tree: ast.Module) -> Iterator[str]:
    """Yield the names that a module's classes define, in their bodies or by assigning to `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_self(node.value):
            yield node.attr
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            match member:
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                    yield name
                case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                    yield name


def _private_attributes(tree: ast.Module) -> Iterator[tuple[ast.expr, ast.expr, str]]:
    """Yield each use of a private attribute: its node, the object that has the attribute, and the name."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                pass
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]):
                pass
            case _:
                continue
        is_of_a_named_tuple = name in ("_asdict", "_fields", "_make", "_replace")
        if name.startswith("_") and not name.endswith("__") and not is_of_a_named_tuple:
            yield node, owner, name
