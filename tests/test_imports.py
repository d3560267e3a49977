"""The import rule of docs/design.md. Imports inside functions count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import sm12x_plugin

PACKAGE = Path(sm12x_plugin.__file__).parent
# A folder imports only from those in later rows.
FOLDERS = [
    ["cli"],
    ["doctor", "bench"],
    ["commands"],
    ["engines.vllm", "engines.sglang"],
    ["engines"],
    ["comm"],
    ["autotune"],
    ["policy"],
    ["ops"],
    ["checkpoint"],
    ["kernels"],
    ["runtime"],
    ["core"],
]
ROW = {folder: row for row, folders in enumerate(FOLDERS) for folder in folders}
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if file.parent != PACKAGE
}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name.partition(".")[2] in FILES else node.module


IMPORTS = {module: set(imported_by(file)) for module, file in FILES.items()}
OWN = {
    module: {name.partition(".")[2] for name in names if name.startswith("sm12x_plugin.")}
    for module, names in IMPORTS.items()
}
EDGES = [(module, other) for module, others in OWN.items() for other in others]


def folder_of(module):
    return next(folder for folder in ROW if f"{module}.".startswith(f"{folder}."))


def test_a_folder_imports_only_from_those_below_it():
    def is_allowed(source, target):
        return source == target or ROW[source] < ROW[target]

    assert len(EDGES) > len(FILES)
    assert [edge for edge in EDGES if not is_allowed(*map(folder_of, edge))] == []


def test_there_are_no_cycles():
    assert set(graphlib.TopologicalSorter(OWN).static_order()) == FILES.keys()


def test_an_engine_is_reached_only_through_its_compat_module():
    packages = {name.partition(".")[0] for names in IMPORTS.values() for name in names}
    assert "torch" in packages and not packages & {"vllm", "sglang"}


def test_the_command_and_what_doctor_needs_load_neither_torch_nor_triton():
    light = [m for m in FILES if folder_of(m) in ("core", "checkpoint", "policy", "doctor", "cli")]
    # The dry run has a process of its own.
    light = [m for m in light if not m.startswith("doctor.dry_run.")]
    light += [m for m in FILES if m.endswith((".spec", ".features"))]
    script = "".join(f"import sm12x_plugin.{module}\n" for module in light)
    script += "import sys\nassert not {'torch', 'triton'} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
