import ast
import pathlib
import subprocess
import sys

IMPORT_EVERYTHING = """
import importlib, importlib.util, os, pkgutil
import jax

settings, environment = dict(jax.config.values), dict(os.environ)
import gpt2_jax, pallas_kernels

extras = {"triton": "jax_triton", "harness": "lm_eval"}
left_out = ["__main__", *(part for part, needed in extras.items() if not importlib.util.find_spec(needed))]
for package in (gpt2_jax, pallas_kernels):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not any(part in module.name for part in left_out):
            importlib.import_module(module.name)

print([name for name, value in settings.items() if jax.config.values[name] != value])
print([name for name in os.environ if name[:3] in ("JAX", "XLA") and os.environ[name] != environment.get(name)])
# Nor has a device been claimed: after that, JAX refuses this setting.
jax.config.update("jax_num_cpu_devices", 3)
"""


def test_importing_changes_no_setting_of_jax():
    done = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n[]\n"), done.stderr


# A module may import from its own line and from those above it.
LAYERS = [
    {"checks", "files", "progress", "devices"},
    {"tokenization", "data"},
    {"models", "cache"},
    {"runner", "description", "quantize"},
    {"checkpoint", "generation", "scoring"},
    {"engine"},
    {"language_model"},
    {"chat", "training"},
    {"server", "harness"},
    {"cli", "__init__"},
]
ROOT = pathlib.Path(__file__).parents[1]


def imported_parts(path):
    """The top-level parts of gpt2_jax that a file imports, wherever in it that happens."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            yield from ([*name, "__init__"][1] for name in names if name[0] == "gpt2_jax")


def test_imports_point_only_backwards():
    depth = {name: index for index, names in enumerate(LAYERS) for name in names}
    forwards = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in ROOT.glob("gpt2_jax/**/*.py")
        for part in imported_parts(path)
        if depth[part] > depth[path.relative_to(ROOT).parts[1].removesuffix(".py")]
    ]
    assert forwards == []
    assert [path for path in ROOT.glob("pallas_kernels/**/*.py") if any(imported_parts(path))] == []
