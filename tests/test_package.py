import subprocess
import sys

IMPORT_EVERYTHING = """
import importlib, importlib.util, os, pkgutil
import jax

settings, environment = dict(jax.config.values), dict(os.environ)
import gpt2_jax, pallas_kernels

has_triton = importlib.util.find_spec("jax_triton")
for package in (gpt2_jax, pallas_kernels):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("__main__") and (has_triton or "triton" not in module.name):
            importlib.import_module(module.name)

print([name for name, value in settings.items() if jax.config.values[name] != value])
print([name for name in os.environ if name[:3] in ("JAX", "XLA") and os.environ[name] != environment.get(name)])
# Nor has a device been claimed: after that, JAX refuses this setting.
jax.config.update("jax_num_cpu_devices", 3)
"""


def test_importing_changes_no_setting_of_jax():
    done = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n[]\n"), done.stderr
