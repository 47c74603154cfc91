"""`--model model.onnx`: a graph that another exporter wrote."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from pipeline import InputError, load_bundle
from pipeline.config import Config
from pipeline.recipes import registry
from tests.export.workbench import run_subject
from tests.support import enginesmith

TEXT = """
<ir_version: 8, opset_import: ["": 17]>
pooled (int64[N, "sequence length"] "ids:0", int64[N, "sequence length"] mask) => (TYPE[N, 16] total)
<int64[1] last = {2}, int64[1] middle = {1}> {
    rows = Gather(table, "ids:0")
    wide = Unsqueeze(mask, last)
    kept = CastLike(wide, rows)
    masked = Mul(rows, kept)
    total = ReduceSum<keepdims = 0>(masked, middle)
}
"""


def saved(path, dtype=np.float32, seed=0, **options):
    """Write the graph, and return its table."""
    model = onnx.parser.parse_model(TEXT.replace("TYPE", "float" if dtype == np.float32 else "float16"))
    table = np.random.default_rng(seed).normal(size=(40, 16)).astype(dtype)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    onnx.save(model, path, **options)
    return table


def subject_in(path):
    source = registry.locate(Config.model_validate({"model": {"path": str(path)}}), path.parent)
    return registry.loader(source.recipe)(source)


def assert_pools(folder, table, rows=2):
    ids, mask = np.arange(rows * 5).reshape(rows, 5), np.ones((rows, 5), np.int64)
    mask[-1, 3:] = 0
    with load_bundle(folder) as bundle:
        total = bundle["model"].run({"ids_0": ids, "mask": mask})["total"]
    np.testing.assert_allclose(total, (table[ids] * mask[..., None]).sum(1), atol=10 * np.finfo(table.dtype).eps)


def test_a_graph_builds_with_no_config_and_follows_its_side_file(tmp_path):
    path, flags = tmp_path / "my model.ONNX", ("--batch-size", "1,2,4", "-o", tmp_path / "out")
    for seed in (0, 1):
        (tmp_path / "weights.bin").unlink(missing_ok=True)
        table = saved(path, seed=seed, format="protobuf", save_as_external_data=True, location="weights.bin")
        # As in a hub's cache.
        (tmp_path / "weights.bin").symlink_to((tmp_path / "weights.bin").rename(tmp_path / f"blob{seed}"))
        result = enginesmith("build", "--model", path.name, *flags, cwd=tmp_path).assert_ok()
        assert_pools(tmp_path / "out/onnx", table, rows=3)
    manifest = json.loads((tmp_path / "out/engines/manifest.json").read_text())
    assert (manifest["backend"], manifest["reference"]) == ("tensorrt-rtx", "onnxruntime")
    assert manifest["components"]["model"]["inputs"][0]["shape"] == ["batch", "sequence_length"]
    assert "PyTorch" not in result.stdout
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(InputError, match=r"weights\.bin, which is missing or truncated"):
        subject_in(path)


@pytest.mark.parametrize(("settings", "dtype"), [({}, "float16"), ({"precision": "fp32"}, "float32")])
def test_a_graph_in_fp16_stays_so_or_is_widened(tmp_path, settings, dtype):
    table = saved(tmp_path / "half.onnx", np.float16)
    exported = run_subject(tmp_path / "build", subject_in(tmp_path / "half.onnx"), **settings)
    assert exported.specs["model"].outputs[0].dtype == dtype
    assert_pools(tmp_path / "build/out/onnx", table)


def test_what_cannot_be_done_with_a_graph_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(InputError, match="does not exist"):
        subject_in(path)
    saved(path)
    assert subject_in(path).sample(4, sequence_length=200)["ids:0"].max() == 39
    with pytest.raises(InputError, match="is in fp32"):
        run_subject(tmp_path / "build", subject_in(path), precision="fp16")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="truncated"):
        subject_in(path)
