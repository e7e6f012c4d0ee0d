import ast
import re
import tomllib

import pytest
import ray
from packaging.requirements import Requirement

import distrt
from distrt.driver.cluster import ray_internals
from distrt.errors import ClusterError
from support.processes import ROOT

FOLDERS = ["distrt", "scheduler", "workers", "examples", "benchmarks"]
UNPROMISED = ("ray.experimental", "ray.internal", "ray.util.client", "ray.worker", "ray.state")


def is_hidden(name):
    if name in ("_asdict", "_fields", "_make", "_replace"):  # of any named tuple
        return False
    return name.startswith("__ray") or (name.startswith("_") and not name.endswith("__"))


def names_in(node):
    """The dotted names that one node of a syntax tree imports or reads."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
        return [".".join(ast.unparse(one).strip("'") for one in node.args[:2])]
    if isinstance(node, ast.keyword):
        return [f"keyword.{node.arg}"]
    return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []


def private_uses(source):
    """Any handle may be Ray's, so where Ray is imported only `self` may have hidden names read."""
    names = [name for node in ast.walk(ast.parse(source)) for name in names_in(node)]
    if not any(name.split(".")[0] == "ray" for name in names):
        return []
    return [
        name
        for name in names
        for *owner, last in [name.split(".")]
        if name.startswith(UNPROMISED)
        or (owner[:1] == ["ray"] and any(map(is_hidden, owner)))
        or (is_hidden(last) and owner not in (["self"], ["cls"]))
    ]


def test_one_file_holds_all_that_is_private_to_ray():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    sources = {path: text for path in paths if re.search(r"\bray\b", text := path.read_text())}
    found = {path: uses for path, text in sources.items() if (uses := private_uses(text))}
    assert found.pop(ROOT / "distrt/driver/cluster/ray_internals.py")
    assert found == {}


@pytest.mark.parametrize(
    "line",
    [
        "from ray._private import worker",
        "from ray import _raylet",
        "import ray._common.utils as utils",
        "ray._config.initialize('')",
        "ray.util.client.ray.is_connected()",
        "self._actors[0]._actor_id",
        "getattr(actor, '_actor_id')",
        "actor.__ray_call__.remote(print)",
        "ray.init(_temp_dir='/tmp')",
    ],
)
def test_each_way_to_reach_a_private_name_is_found(line):
    assert private_uses(f"import ray\n{line}")


def test_no_later_release_of_ray_is_allowed_than_the_one_under_test():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (needed,) = (one for one in map(Requirement, project["dependencies"]) if one.name == "ray")
    major, minor = map(int, ray.__version__.split(".")[:2])
    assert ray.__version__ in needed.specifier
    assert f"{major}.{minor + 1}.0" not in needed.specifier


def test_a_ray_that_has_renamed_its_switch_for_loopback_is_not_started(monkeypatch):
    monkeypatch.delattr(ray_internals.ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(ClusterError, match="lacks ENABLE_RAY_CLUSTER"):
        ray_internals.starting_locally(print).__enter__()


@pytest.mark.parametrize(
    ("setting", "variable", "is_client", "words"),
    [
        ("ray://127.0.0.1:1", "", False, r"the cluster .* Ray Client \(ray://\)"),
        (None, "ray://127.0.0.1:1", False, r"RAY_ADDRESS .* Ray Client \(ray://\)"),
        ("auto", "ray://127.0.0.1:1", False, r"RAY_ADDRESS .* Ray Client \(ray://\)"),
        (None, "http://127.0.0.1:1", False, "RAY_ADDRESS .* is a URL"),
        (None, "", True, r"connected through Ray Client \(ray://\)"),
    ],
)
def test_a_driver_outside_its_cluster_is_refused(setting, variable, is_client, words, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: is_client)
    with pytest.raises(ClusterError, match=f"{words}.*distrt submit"):
        distrt.Pipeline(distrt.trace(lambda x: x + 1, {}), cluster=setting)
