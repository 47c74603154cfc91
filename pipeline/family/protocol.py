"""What a family of models offers. Its entry module has one `Family`, under the name `FAMILY`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.contract.metadata import Metadata
from pipeline.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from pipeline.family.changes import CarriedFiles
    from pipeline.family.policy import Policy, PolicyBundle
    from pipeline.family.source import Source
    from pipeline.family.subject import Subject
    from pipeline.wiring.routes import Wiring

#: What `enginesmith run --json` prints: `text`, `labels`, or else first one other key. Its values are JSON.
Answer = dict[str, Any]
#: A loaded component's `run`.
ComponentRun = Callable[[Mapping[str, "NDArray[np.generic]"]], Mapping[str, "NDArray[np.generic]"]]


@dataclass(frozen=True)
class Question:
    """What `enginesmith run` or `bundle.answer` was given. Making one raises `InputError` if no model could take it."""

    text: str | None = None
    image: Path | None = None
    audio: Path | None = None
    max_new_tokens: int | None = None
    #: A second `--text`.
    text_pair: str | None = None
    #: The language that is spoken in `audio`.
    language: str | None = None
    #: Whether the answer is to say when each part of `audio` is spoken.
    timestamps: bool = False
    #: Those after `image`, for a model that takes pictures among its text.
    more_images: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        if self.text is None and not (self.image or self.audio):
            raise InputError("there is nothing to answer.", "Pass --text, --image or --audio.")
        if self.text is None and self.text_pair is not None:
            raise InputError("there is a second text, and no first.", "Give both, or give the one as `text`.")
        for name, text in (("text", self.text), ("text_pair", self.text_pair), ("language", self.language)):
            if text is not None:
                _assert_is_text(name, text)
        for path in (self.image, *self.more_images, self.audio):
            if path is not None and not path.exists():
                raise InputError(f"{path} does not exist.", "Give the path of an image or a sound.")
        count = self.max_new_tokens
        if count is not None and (type(count) is not int or count < 1):
            raise InputError(f"max_new_tokens is {count!r}.", "Give an int of 1 or more.")


def _assert_is_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"{name} is a {type(text).__name__}, not a str.", "Ask once for each text.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is no valid Unicode at place {error.start}.", "Convert it to UTF-8.") from error


@dataclass(frozen=True)
class RuntimeHalf:
    """What a family does beside a finished bundle. It runs under `enginesmith-runtime`, which has no exporter.

    A hook's folder holds checked copies of `Subject.files`, and lasts for the call. Whatever needs a hook that is
    `None` is refused with an `InputError`.
    """

    #: For each `kind` of `Subject.wiring`, a function that imports and returns it.
    wirings: Mapping[str, Callable[[], Wiring]] = field(default_factory=dict)
    #: `empty_model(folder, metadata)` gives the model with no weights, for `bundle.model()`.
    empty_model: Callable[[Path, Metadata], object] | None = None
    #: `processor(folder, metadata)` gives `bundle.processor()`.
    processor: Callable[[Path, Metadata], object] | None = None
    #: `answerer(folder, metadata, runs)` gives the function behind `bundle.answer` and `enginesmith run`, from each
    #: component's `run`. It is called once, and reads then all that it needs of the folder.
    answerer: Callable[[Path, Metadata, Mapping[str, ComponentRun]], Callable[[Question], Answer]] | None = None
    #: In place of that, `answer(folder, metadata, model, question)` answers with `bundle.model()`.
    answer: Callable[[Path, Metadata, Any, Question], Mapping[str, object]] | None = None
    #: `policy(bundle)` gives the function that opens a session for one more robot: `bundle.policy()`, and `serve`.
    policy: Callable[[PolicyBundle], Callable[[], Policy]] | None = None
    #: `compare_meaning(old, new)` gives `diff` a kind, a sentence, and whether callers break, for each change.
    compare_meaning: Callable[[CarriedFiles, CarriedFiles], Iterable[tuple[str, str, bool]]] | None = None


def _recognizes_nothing(folder: Path) -> bool:
    return False


def _lists_no_files(source: Source) -> Source:
    return source


@dataclass(frozen=True)
class Family:
    """The hooks of a family of models. Every build imports them, so each imports torch only when it is called."""

    #: Loads the model. Whatever it raises fails the build, by default as an `InputError`.
    load: Callable[[Source], Subject]
    #: Whether a folder holds such a model.
    recognizes: Callable[[Path], bool] = _recognizes_nothing
    #: Gives the `Source` with its `files`, or raises `InputError`.
    locate: Callable[[Source], Source] = _lists_no_files
    #: The values of `model.path` that are its own, and no folder.
    models: Sequence[str] = ()
    #: The endings of the files that `model.path` may name.
    suffixes: Sequence[str] = ()
    #: `subject(folder, metadata, model)` says how `diff --run` calls `bundle.model()`.
    subject: Callable[[Path, Metadata, Any], Subject] | None = None
    #: `made_up_examples(files, count)` gives examples for that subject's `encode`, where the user gives none.
    made_up_examples: Callable[[CarriedFiles, int], Sequence[object]] | None = None
    runtime: RuntimeHalf = field(default_factory=RuntimeHalf)
    #: Not public. Whether `load` gives another model if the config has `quantize`.
    loads_for_quantization: bool = False


@dataclass(frozen=True)
class BundleFamily:
    """What the runtime is handed with a bundle. Running components needs neither, so each is imported when called.

    Both raise `InputError` if the family's package is missing or broken.
    """

    runtime: Callable[[], RuntimeHalf]
    wiring: Callable[[], Wiring]
