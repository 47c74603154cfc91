"""`--executor ray`, on a real cluster of two nodes in a network namespace that has loopback alone."""

import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import Project, environment

pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.xdist_group("ray")]

MATRIX = "matrix:\n  batch_size: [1, 2]\n  precision: [fp32, fp16]\n"
VARIANTS = [f"batch{batch}-{precision}" for batch in (1, 2) for precision in ("fp32", "fp16")]
NAMESPACE = ["unshare", "--map-root-user", "--net"]

PLACE = """
import functools, json, pathlib, sys
import ray
from pipeline.errors import InputError
from pipeline.runner.cluster import RayExecutor
from pipeline.runner.task import Task
from pipeline.steps import Demands

executor = RayExecutor(pathlib.Path(sys.argv[1]), None, {})
# The action runs in a child of Ray's worker, which inherits the GPU that Ray assigned.
seen = functools.partial(eval, "{'gpu': __import__('os').environ.get('CUDA_VISIBLE_DEVICES')}")
found = {"nodes": len(ray.nodes())}
for gpu in ("sm89", "sm90"):
    try:
        found[gpu] = executor.run(Task("build head", seen, Demands(gpu=gpu), None, 600), lambda: None)
    except InputError as error:
        found[gpu] = str(error)
found["memory"] = [
    executor.placement(Task("export head", seen, Demands(50 << 20, model_memory=size), None, 600))["memory"]
    for size in (0, 100 << 20, 1 << 50)
]
found["most"] = max(node["Resources"]["memory"] for node in ray.nodes())
executor.close()
print(json.dumps(found))
"""


@dataclass
class Cluster:
    prefix: list
    env: dict
    project: Project


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not tools or subprocess.run([*NAMESPACE, "ip", "link", "set", "lo", "up"], check=False).returncode:
        pytest.skip("no network namespace can be made here, and Ray is not started outside one")
    project = Project.create(tmp_path_factory.mktemp("ray"))
    with tempfile.TemporaryDirectory() as home:  # Short, since Ray's sockets lie below it.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with subprocess.Popen(
            [*NAMESPACE, sys.executable, Path(__file__).with_name("cluster.py")],
            env=environment(**env, **project.fault("die-once:head.engine")),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as nodes:
            address = next(line for line in nodes.stdout if line.startswith("ready")).split()[1]
            prefix = ["nsenter", "--target", str(nodes.pid), "--user", "--net", "--preserve-credentials"]
            yield Cluster(prefix, env | {"RAY_ADDRESS": address}, project)
            nodes.communicate(timeout=120)


def test_a_matrix_gives_the_same_bundles_on_ray_although_a_worker_is_killed(cluster, tmp_path):
    remote, local = cluster.project, Project.create(tmp_path)
    for project in (remote, local):
        project.edit("config.yaml", "batch_size: 2\n", MATRIX)
    report = remote.build("--executor", "ray", prefix=cluster.prefix, env=cluster.env).assert_ok().json
    assert (remote / "struck").exists(), "a worker of Ray was killed as it wrote an engine"
    assert list(report["variants"]) == VARIANTS
    local.build().assert_ok()
    for name in VARIANTS:
        assert remote.repeatable(f"out/{name}") == local.repeatable(f"out/{name}")


def test_a_step_that_needs_a_gpu_goes_to_a_node_of_its_type(cluster, tmp_path):
    command = [*cluster.prefix, sys.executable, "-c", PLACE, tmp_path]
    found = json.loads(subprocess.check_output(command, env=environment(**cluster.env), timeout=600))
    assert (found["nodes"], found["sm89"]) == (2, {"gpu": "0"})
    assert found["memory"] == [450 << 20, 550 << 20, found["most"]]
    assert "sm90, but the cluster has L4" in found["sm90"]
