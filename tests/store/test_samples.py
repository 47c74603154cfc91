import numpy as np

from pipeline.contract.files import Span
from pipeline.store.samples import Sample, read_samples, write_samples


def test_tensors_are_read_in_one_order_so_that_manifests_repeat(tmp_path):
    tensors = {name: np.zeros(2, np.float32) for name in "hgfedcba"}
    write_samples(tmp_path / "samples", [Sample(tensors, tensors, {})])
    (sample,) = read_samples(Span.of(tmp_path / "samples"))
    assert list(sample.inputs) == list(sample.outputs) == sorted(tensors)
