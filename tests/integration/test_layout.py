"""Imports must follow the layers of docs/architecture.md, and every imported library must be declared."""

import ast
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LAYERS = [
    ["errors", "prompts"],
    ["utils"],
    ["audio", "metrics", "nn"],
    ["results", "options", "data", "grounding"],
    ["scoring", "encoders", "audit"],
    ["storage", "model"],
    ["detector", "explain", "hub"],
    ["registry", "chat"],
    [""],  # allm/__init__.py
    ["training"],
    ["audio_llm", "baselines"],
    ["hf", "eval"],
    ["app", "recipes"],
    ["cli"],
    ["eval.bench", "__main__"],
]
LAYER_BY_PACKAGE = {f"allm.{name}".rstrip("."): index for index, names in enumerate(LAYERS) for name in names}
EXTRA_BY_PACKAGE = {
    "allm.app": "serve",
    "allm.training.deepspeed": "deepspeed",
    "allm.eval.bench": "dev",
    "allm.eval.evaluate_module": "dev",
    "allm.eval.modules": "dev",
}
INDIRECT_DEPENDENCIES = {
    "python-multipart",  # starlette needs it to parse forms, and does not require it
    "silero-vad",  # only its weights are read
}


def find_source_modules():
    paths_by_module = {}
    for package, directory in PYPROJECT["tool"]["setuptools"]["package-dir"].items():
        for path in (ROOT / directory).rglob("*.py"):
            parts = path.relative_to(ROOT / directory).with_suffix("").parts
            paths_by_module[".".join([package, *parts]).removesuffix(".__init__")] = path
    return paths_by_module


SOURCE_MODULES = find_source_modules()


def find_innermost_package(packages, module):
    return max((package for package in packages if f"{module}.".startswith(f"{package}.")), key=len, default=None)


def iter_imports(path):
    """Yield every module that `path` imports: lazily, inside functions and for annotations too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SOURCE_MODULES else node.module


def build_import_graph():
    return {module: set(iter_imports(path)) & SOURCE_MODULES.keys() for module, path in SOURCE_MODULES.items()}


def get_declared_libraries(extra=None):
    project = PYPROJECT["project"]
    libraries = set()
    for requirement in map(Requirement, project["optional-dependencies"][extra] if extra else project["dependencies"]):
        if not requirement.marker or requirement.marker.evaluate():
            libraries.add(canonicalize_name(requirement.name))
            libraries.update(*map(get_declared_libraries, requirement.extras))
    return libraries


def find_imported_libraries(paths, local_names=("allm",)):
    """Return the distributions that each file imports."""
    distributions = packages_distributions()
    libraries_by_path = {}
    for path in paths:
        names = {module.partition(".")[0] for module in iter_imports(path)} - {*sys.stdlib_module_names, *local_names}
        libraries_by_path[path] = {canonicalize_name(distributions.get(name, [name])[0]) for name in names}
    return libraries_by_path


def test_modules_import_only_from_own_package_or_lower_layers():
    violations = []
    for module, imported_modules in build_import_graph().items():
        package = find_innermost_package(LAYER_BY_PACKAGE, module)
        assert package != "allm" or module == "allm", f"{module} has no layer"
        for imported_module in imported_modules:
            imported_package = find_innermost_package(LAYER_BY_PACKAGE, imported_module)
            if imported_package != package and LAYER_BY_PACKAGE[imported_package] >= LAYER_BY_PACKAGE[package]:
                violations.append(f"{module} -> {imported_module}")
    assert violations == []


def test_import_graph_has_no_cycle():
    TopologicalSorter(build_import_graph()).prepare()  # raises CycleError


def test_package_root_has_at_most_eight_modules():
    assert len(list((ROOT / "allm").glob("*.py"))) <= 8


def test_pyproject_lists_every_package():
    packages = {module for module, path in SOURCE_MODULES.items() if path.name == "__init__.py"}
    assert set(PYPROJECT["tool"]["setuptools"]["packages"]) == packages


def test_detector_model_and_processor_parameters_are_not_any():
    violations = []
    for module, path in SOURCE_MODULES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            is_component = isinstance(node, ast.arg) and node.arg in ("detector", "model", "processor")
            if is_component and node.annotation and ast.unparse(node.annotation) == "Any":
                violations.append(f"{module}:{node.lineno}")
    assert violations == []


def test_imported_libraries_equal_declared_libraries():
    imported = find_imported_libraries(SOURCE_MODULES.values())
    for module, path in SOURCE_MODULES.items():
        extra = EXTRA_BY_PACKAGE.get(find_innermost_package(EXTRA_BY_PACKAGE, module))
        assert imported[path] <= get_declared_libraries() | get_declared_libraries(extra), module
    declared = get_declared_libraries() | get_declared_libraries("serve") | get_declared_libraries("deepspeed")
    assert declared.difference(*imported.values()) == INDIRECT_DEPENDENCIES


def test_dev_extra_declares_test_imports():
    paths = [*(ROOT / "tests").rglob("*.py"), ROOT / "scripts/screenshot.py"]
    imported = set().union(*find_imported_libraries(paths, ("allm", "support")).values())
    assert imported - get_declared_libraries() - get_declared_libraries("dev") == set()
