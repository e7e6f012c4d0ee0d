"""A node has Ray, the libraries that the docs list, and no more of distrt's dependencies."""

import subprocess
import sys

from distrt.driver.cluster import bootstrap

SCRIPT = """
import importlib, pkgutil, runpy, sys
from importlib.metadata import packages_distributions

bootstrap = runpy.run_path(sys.argv[1])  # which imports Ray
before = set(sys.modules)
bootstrap["_import_lazily"]("distrt")
for package in ("workers", "kernels", "opset", "tracing"):
    path = importlib.import_module(f"distrt.{package}").__path__
    for module in pkgutil.walk_packages(path, f"distrt.{package}."):
        importlib.import_module(module.name)
owners = packages_distributions()
print(*{owner for name in sys.modules.keys() - before for owner in owners.get(name, ())})
"""


def test_workers_import_only_what_nodes_are_checked_for():
    command = [sys.executable, "-c", SCRIPT, bootstrap.__file__]
    imported = subprocess.check_output(command, text=True).replace("_", "-").split()
    assert "numba" in imported
    # numba brings llvmlite, and Ray its own psutil.
    assert set(imported) <= {*bootstrap.versions(), "distrt", "llvmlite", "psutil"}
