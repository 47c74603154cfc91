"""A backend whose engine is the compressed graph, run by ONNX's reference evaluator."""

import zlib

from pipeline.backends import Backend, Target


class ReferenceBackend(Backend):
    def __init__(self, target):
        self.target = target

    @classmethod
    def for_build(cls, name, options):
        return cls(Target(name, "1.0"))

    @classmethod
    def for_target(cls, target):
        return cls(target)

    def file_name(self, component):
        return f"{component.name}.acme"

    def build(self, component, graph, profile, folder):
        import onnx

        model = onnx.load(graph[component.onnx])
        (folder / self.file_name(component)).write_bytes(zlib.compress(model.SerializeToString()))

    def load(self, component, file, spans, options):
        return Evaluator(zlib.decompress(spans[file].head(spans[file].size)))


class Evaluator:
    def __init__(self, graph):
        from onnx.reference import ReferenceEvaluator

        self._evaluator = ReferenceEvaluator(graph)

    def run(self, inputs):
        arrays = {name: value.detach().numpy() if hasattr(value, "detach") else value for name, value in inputs.items()}
        return dict(zip(self._evaluator.output_names, self._evaluator.run(None, arrays), strict=True))

    def close(self):
        self._evaluator = None
