"""The bundle that `load_bundle` returns."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.backends.arrays import Array
from pipeline.backends.onnxruntime import OnnxRuntimeBackend
from pipeline.backends.protocol import Backend, Engine, LoadOptions
from pipeline.backends.selection import backend_of
from pipeline.contract.bundle import Contents
from pipeline.contract.chain import chain_of
from pipeline.contract.components import ComponentSpec
from pipeline.contract.kv_cache import IMAGE_LEN
from pipeline.contract.program import NoProgram, Program
from pipeline.contract.tensors import TensorSpec, own_outputs
from pipeline.errors import InputError, StageError, nearest
from pipeline.family.end_to_end import takes_photo
from pipeline.family.policy import Policy
from pipeline.family.protocol import Answer, BundleFamily, Question
from pipeline.runtime.component import LoadedComponent, load_chain
from pipeline.runtime.model_files import call_with_files, runtime_half
from pipeline.runtime.photo_answers import answer_photo
from pipeline.runtime.policy import policy_opener
from pipeline.runtime.program import LoadedProgram, read_tensors
from pipeline.runtime.session import Session


class Bundle(Mapping[str, LoadedComponent]):
    """A loaded model, from `load_bundle`. It maps names to its components, and an unknown name raises `KeyError`.

    Close it, or use it in a `with` block, to free the engines.
    """

    def __init__(
        self,
        contents: Contents,
        backend: Backend,
        files: Mapping[str, str],
        options: LoadOptions,
        family: BundleFamily | None,
        *,
        whole: bool = True,
    ) -> None:
        self._contents = contents
        self._backend = backend
        self._handed = family
        self._model: Any = None
        self._open_policy: Callable[[], Policy] | None = None
        self._answerer: Callable[[Question], Answer] | None = None
        self._components: dict[str, LoadedComponent] = {}
        self._chain: dict[str, LoadedComponent] = {}
        self._graphs: dict[str, LoadedComponent] = {}
        self._program: LoadedProgram | NoProgram = NoProgram("only some of its components were loaded")
        program = contents.program if whole else self._program
        graphs = program.graphs if isinstance(program, Program) else {}
        # Between the calls of a graph with a KV cache, PyTorch chooses the next token on threads of its own.
        takes_turns = len(files) + len(graphs) > 1 or contents.metadata.has_kv_cache
        options = dataclasses.replace(options, takes_turns=takes_turns)
        chain = chain_of(contents.metadata, contents.components) if whole else None
        chained = set(chain.names if chain else ())
        if isinstance(program, Program) and len(program.calls) > 1:
            chained |= {call.component for call in program.calls}

        engines: list[Engine] = []

        def load(spec: ComponentSpec, file: str) -> LoadedComponent:
            own_options = dataclasses.replace(options, chained=spec.name in chained)
            engine = backend.load(spec, file, contents.spans, own_options)
            engines.append(engine)
            cache_runner = backend.cache_runner(engine, own_options) if spec.token_axes else None
            return LoadedComponent(spec, contents.metadata, engine, cache_runner=cache_runner)

        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            for name, file in files.items():
                self._components[name] = load(contents.components[name], file)
            for name, spec in graphs.items():
                self._graphs[name] = load(spec, backend.file_name(spec))
            backend.share_memory(engines)
            self._chain = load_chain(chain, self._components, contents.metadata, backend, options)
            if isinstance(program, Program):
                called = self._components | self._graphs
                tensors = read_tensors(program, contents.spans)
                self._program = LoadedProgram(program, called, contents.metadata, tensors, backend, options)
            else:
                self._program = program
            undo.pop_all()

    @property
    def _family(self) -> BundleFamily:
        assert self._handed is not None, "this bundle was loaded for its components alone"
        return self._handed

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of `export_metadata.json`."""
        return self._contents.metadata.to_json()

    @property
    def verification(self) -> str:
        """`none`, `graph` or `engine`. An `onnx/` folder records no verification."""
        return self._contents.manifest.verification if self._contents.manifest else "none"

    @property
    def digest(self) -> str | None:
        """The manifest's `digest`, which tells this bundle from any other. An `onnx/` folder has none."""
        manifest = self._contents.manifest
        return str(manifest.to_json()["digest"]) if manifest else None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """What `run` takes. `InputError` if the bundle cannot run as a whole."""
        return self._loaded_program().program.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """What `run` gives. `InputError` if the bundle cannot run as a whole."""
        return own_outputs(self._loaded_program().program.outputs)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """Run the whole model once. A model with state starts from its first state, and nothing is kept.

        Args:
            inputs: The model's own arguments by name, in its own dtypes, as NumPy arrays or DLPack tensors. A nested
                argument may be given as it is, or by names such as `batch.image`. Noise that is left out is drawn.

        Returns:
            The model's outputs by name, as NumPy arrays.

        Raises:
            InputError: A name, dtype, shape or value does not fit. Or the bundle is closed, or has no program.
            StageError: An engine failed.
        """
        return self._loaded_program().run(inputs)

    def session(self, *, seed: int | None = None) -> Session:
        """Start a stream of calls that carries the model's state from one to the next.

        Args:
            seed: Makes the noise that the model draws the same in each such session.

        Returns:
            A session with state of its own. It works until the bundle is closed.

        Raises:
            InputError: The bundle has no program, or the seed is no whole number of 0 or more.
        """
        return Session(self._loaded_program(), seed)

    def _loaded_program(self) -> LoadedProgram:
        if isinstance(self._program, NoProgram):
            cause = f"{self._contents.path} cannot run the whole model: {self._program.reason.rstrip('.')}."
            raise InputError(cause, self._program.remedy)
        return self._program

    @contextlib.contextmanager
    def attach(self, model: object, *, free_weights: bool = False, check_weights: bool = True) -> Iterator[None]:
        """Make a model's own forward run the engines in place of its components.

        Args:
            model: The model that the bundle was built from.
            free_weights: Free the weights that the engines replace, for good. The model then runs only while attached.
            check_weights: Compare every weight of the components with the bundle's, which reads them once.

        Returns:
            A context manager. After its block, the model is as it was, but for freed weights.

        Raises:
            InputError: On entry, the model lacks a component or has other weights, or the bundle's wiring is absent
                or not installed. The model is then as it was. Within the block, a call does not fit its engine.
        """
        from pipeline.runtime.attach import attached

        runs = self._components | self._chain
        contents = self._contents
        wiring = self._family.wiring()
        with attached(model, wiring, contents.metadata, contents.components, runs, free_weights, check_weights):
            yield

    def answer(
        self,
        text: str | None = None,
        text_pair: str | None = None,
        *,
        image: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        audio: str | os.PathLike[str] | None = None,
        max_new_tokens: int | None = None,
        language: str | None = None,
        timestamps: bool = False,
        picture: str | os.PathLike[str] | None = None,
    ) -> Answer:
        """What `enginesmith run` prints: the model's text, labels or embedding.

        Args:
            text: A prompt, or a text to classify or embed.
            text_pair: A second text, such as the context of a question.
            image, audio: Files. A vision-language model also takes a list of images.
            max_new_tokens: By default the checkpoint's own limit or else 128, as far as that fits.
            language: For Whisper, the code or the English name of the language that is spoken.
            timestamps: Whether to give `segments`, with the times at which they are spoken.
            picture: A file to write: the photo, with the answer's boxes, mask or labels drawn on it.

        Returns:
            `text` and `finish_reason`, or `labels`, an `embedding` or a `similarity`. A segmenter that was built
            end to end also gives its `mask`, as a NumPy array.

        Raises:
            InputError: The model does not take these arguments, or the bundle carries no processor for them.
            BundleError: A file has changed since the bundle was loaded.
        """
        if not isinstance(image, os.PathLike | Sequence | None):
            raise InputError(f"image is a {type(image).__name__}, not a file.", "Give its path, or call bundle.run.")
        images = [Path(image)] if isinstance(image, str | os.PathLike) else [Path(path) for path in image or ()]
        if len(images) > 1 and IMAGE_LEN not in self._contents.metadata.axes:
            raise InputError(f"this model takes at most one image, not {len(images)}.", "Ask once for each.")
        question = Question(
            text=text,
            text_pair=text_pair,
            image=images[0] if images else None,
            more_images=tuple(images[1:]),
            audio=None if audio is None else Path(audio),
            max_new_tokens=max_new_tokens,
            language=language,
            timestamps=timestamps,
        )
        if picture is None:
            return self._answer(question)
        from pipeline.runtime import drawing

        drawing.assert_can_draw(images, Path(picture))
        answer = self._answer(question)
        drawing.write_picture(images[0], answer, Path(picture))
        return answer

    def _answer(self, question: Question) -> Answer:
        if isinstance(self._program, LoadedProgram) and takes_photo(self._program.program):
            return answer_photo(self._program, self._contents.metadata, question)
        half = runtime_half(self._contents, self._family)
        if half.answer is not None:
            return dict(call_with_files(self._contents, "answer", half.answer, self.model(), question))
        if self._answerer is None:
            self._answerer = call_with_files(self._contents, "answer", half.answerer, dict(self._components))
        return self._answerer(question)

    def model(self) -> Any:
        """The model with the engines in place of its weights. It needs its library, such as transformers, and no
        checkpoint. For a robot, it is a policy with `get_action`.

        Returns:
            The same object each time. It works until the bundle is closed.

        Raises:
            InputError: The bundle does not carry its model's config, or lacks weights that lie outside its engines.
            BundleError: A file has changed since the bundle was loaded.
        """
        if importlib.util.find_spec("torch") is None:
            raise InputError(
                "`bundle.model()` needs torch, which is not installed.",
                "Install it and the model's library, or use `bundle.run`, `bundle.answer` or `bundle.policy`.",
            )
        from pipeline.runtime.standalone import standalone_model

        if self._model is None:
            runs = self._components | self._chain
            self._model = standalone_model(self._contents, self._family, runs)
        return self._model

    def policy(self) -> Policy:
        """Open a session for one robot: `get_action` takes its raw observation, and gives actions in its units.

        Returns:
            A policy whose history of observations and queue of actions are its own. It needs no torch.

        Raises:
            InputError: The bundle holds no robot's policy, or one that needs a library which is not installed.
            BundleError: A file has changed since the bundle was loaded.
        """
        if self._open_policy is None:
            self._open_policy = policy_opener(self._contents, self._family, self.run, self.model)
        return self._open_policy()

    def processor(self) -> Any:
        """The model's tokenizer or processor, as its library loads it.

        Raises:
            InputError: The bundle carries none.
            BundleError: A file has changed since the bundle was loaded.
        """
        half = runtime_half(self._contents, self._family)
        return call_with_files(self._contents, "processor", half.processor)

    def close(self) -> None:
        """Free the engines. After that, `run` raises `InputError`."""
        if isinstance(self._program, LoadedProgram):
            self._program.close()
        for component in (self._chain | self._graphs | self._components).values():
            component._close()

    def __getitem__(self, name: str) -> LoadedComponent:
        if name not in self._components:
            raise KeyError(f"the bundle has no component {name!r}, only {', '.join(self)}.{nearest(str(name), self)}")
        return self._components[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._components)

    def __len__(self) -> int:
        return len(self._components)

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load_contents(
    contents: Contents, options: LoadOptions, only: str | None = None, family: BundleFamily | None = None
) -> Bundle:
    """Load every component and the program, or `only` one component.

    Without a `family`, the bundle serves only to run them.
    """
    if contents.manifest is None:
        if not contents.components:
            raise InputError(
                f"{contents.path} was exported by another tool, and does not describe its components.",
                "Build it with --steps build --backend onnxruntime, and load that bundle.",
            )
        if reason := OnnxRuntimeBackend().why_cannot_run():
            raise StageError(f"{contents.path} cannot run here: {reason}.")
        graphs = {name: spec.onnx for name, spec in contents.components.items() if only in (None, name)}
        return Bundle(contents, OnnxRuntimeBackend(), graphs, options, family, whole=only is None)
    backend = backend_of(contents.manifest.target)
    if reason := backend.why_cannot_run():
        remedy = (
            "Run it on the machine that it was built for, or build again on this one. To run on the CPU, load the "
            "onnx/ folder or build with --backend onnxruntime."
        )
        raise StageError(f"{contents.path} cannot run here: {reason}.", remedy if backend.target.gpus else "")
    files = {name: built.file for name, built in contents.manifest.components.items() if only in (None, name)}
    return Bundle(contents, backend, files, options, family, whole=only is None)
