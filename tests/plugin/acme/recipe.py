"""The family's entry point. Every command that looks for a recipe imports it, so only `load` imports torch."""

import dataclasses

from pipeline.recipes import Axis, Part, Subject

WIRINGS = {"acme": "acme.wiring"}


def recognizes(folder):
    return (folder / "acme.json").is_file()


def locate(source):
    files = {"weights": [source.folder / "weights.safetensors"], "model files": [source.folder / "acme.json"]}
    return dataclasses.replace(source, files=files, complete=True)


def load(source):
    import torch

    from acme.model import Refiner, Step

    model = Refiner.from_folder(source.folder)
    return Subject(
        model,
        lambda batch_size, frames: {"signal": torch.randn(batch_size, frames, 4)},
        axes={"frames": Axis(opt=6, min=1, max=12)},
        parts={"step": Part(Step(model))},
        wiring={"kind": "acme", "method": "step"},
        run=lambda inputs: model.refine(inputs["signal"]),
        describe=lambda recording, batch_size, precisions: {"rounds": len(recording.calls["step"])},
    )
