import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import spotfield as sf

SOURCE = Path(sf.__file__).parent
PUBLIC = ["pp", "tl", "get", "metrics", "pl", "io", "datasets"]
# From the bottom up. A folder imports only itself and those before it.
ROOMS = [
    "_errors",
    "_settings",
    *(f"_core.{name}" for name in ("runtime", "geometry", "molecules", "field", "vectors", "model")),
    *(f"_core.{name}" for name in ("type_map", "domains", "cells", "paper", "simulate")),
    *(f"_elements.{name}" for name in ("store", "points", "maps", "references", "segmentation", "views")),
    *("pp", "tl", "get", "metrics", "_report", "pl", "io", "datasets", "_cli"),
]
MODULES = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
FUNCTIONS = {
    f"{space}.{name}": getattr(getattr(sf, space), name) for space in PUBLIC for name in getattr(sf, space).__all__
}


def imports(module):
    """The dotted names that a module imports, also inside functions and for types alone."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def our_imports(module):
    for name in imports(module):
        if name.startswith("spotfield."):
            name = name.removeprefix("spotfield.")
            parent = name.rpartition(".")[0]
            yield next(one for one in (name, f"{name}.__init__", parent, f"{parent}.__init__") if one in MODULES)


def modules_in(folder):
    return [module for module in MODULES if f"{module}.".startswith(f"{folder}.")]


def test_every_module_is_in_a_room_that_says_what_it_does():
    housed = {module for room in ROOMS for module in modules_in(room)}
    assert set(MODULES) - housed == {"__init__", "__main__", "_core.__init__", "_elements.__init__"}
    for room in ROOMS[2:]:
        assert ast.get_docstring(ast.parse(MODULES[f"{room}.__init__"].read_text(encoding="utf-8")))


@pytest.mark.parametrize("room", ROOMS)
def test_imports_run_downward(room):
    allowed = {module for lower in ROOMS[: ROOMS.index(room) + 1] for module in modules_in(lower)}
    assert modules_in(room)
    assert not [(module, name) for module in modules_in(room) for name in our_imports(module) if name not in allowed]


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({module: set(our_imports(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_core_knows_no_containers_or_plots():
    libraries = {name.split(".")[0] for module in modules_in("_core") for name in imports(module)}
    assert "numba" in libraries
    assert not libraries & {"spatialdata", "anndata", "matplotlib", "scanpy"}


def test_command_line_uses_public_calls_alone():
    own = modules_in("_cli")
    public = {f"{space}.__init__" for space in PUBLIC}
    assert {name for module in own for name in our_imports(module)} <= {*own, *public}


def test_import_loads_nothing_heavy():
    script = "import sys, spotfield; print(sorted({'numpy', 'numba', 'pandas', 'spatialdata'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature_follows_the_convention(name):
    function, space = FUNCTIONS[name], name.split(".")[0]
    signature = inspect.signature(function)
    parameters = signature.parameters
    positional = [key for key, one in parameters.items() if one.kind != one.KEYWORD_ONLY]
    if space in ("io", "datasets") or name == "pl.diagnostics_pdf":
        assert set(positional) <= {"sdata", "path", "folder"}
    else:
        assert positional == ["sdata"]
    if space in ("pp", "tl"):
        assert signature.return_annotation in (None, "None")
    assert not {"copy", "inplace", "seed", "random_state"} & set(parameters)
    assert "rng" not in parameters or parameters["rng"].default == 0
    assert all(one.annotation is not one.empty for one in parameters.values())
    assert "Examples\n" in function.__doc__
    assert all(key in function.__doc__ for key in parameters)
