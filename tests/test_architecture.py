import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import spotfield as sf

SOURCE = Path(sf.__file__).parent
PUBLIC = ["pp", "tl", "get", "metrics", "pl", "io", "datasets"]
LEVELS = {"_settings": 0, "_core": 1, "_elements": 2, **dict.fromkeys(PUBLIC, 3), "_cli": 4}
FUNCTIONS = {
    f"{space}.{name}": getattr(getattr(sf, space), name) for space in PUBLIC for name in getattr(sf, space).__all__
}


def imports(package):
    for path in (SOURCE / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, [*node.module.split("."), alias.name]) for alias in node.names)


@pytest.mark.parametrize("package", ["_core", "_elements", *PUBLIC])
def test_imports_run_downward(package):
    ours = [(file, parts) for file, parts in imports(package) if parts[0] == "spotfield"]
    assert ours
    assert not [(file, parts) for file, parts in ours if LEVELS[parts[1]] > LEVELS[package]]


def test_core_knows_no_containers_or_plots():
    assert not [one for one in imports("_core") if one[1][0] in ("spatialdata", "anndata", "matplotlib", "scanpy")]


def test_command_line_uses_public_calls_alone():
    ours = [parts for _, parts in imports("_cli") if parts[0] == "spotfield" and parts[1:2] != ["_cli"]]
    assert not [parts for parts in ours if any(part.startswith("_") for part in parts)]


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
