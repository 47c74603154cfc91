"""The user's examples as batches of a model's inputs: one part to calibrate on, and one to judge by."""

from __future__ import annotations

import collections
import functools
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from pipeline.config.schema import DataConfig
from pipeline.contract.profiles import AxisRange
from pipeline.data import Unfit, coco_labels, examples, files, photos, tensors
from pipeline.data.errors import naming_the_setting
from pipeline.data.layout import Layout, layout_of
from pipeline.data.table_columns import TableRow
from pipeline.errors import EnginesmithError, InputError
from pipeline.export import reference
from pipeline.export.fingerprint import raw_bytes
from pipeline.family.subject import Subject
from pipeline.measures.true_labels import TrueLabels
from pipeline.wiring import structure

logger = logging.getLogger(__name__)

Encode = Callable[[Sequence[object]], Mapping[str, object]]

#: The share of the drawn examples that may be skipped.
MOST_SKIPPED = 0.1
_LEAST_EXAMPLES = 8
_LEAST_BATCHES = 3
#: No more examples are taken once they and their inputs fill this.
_MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class Batch:
    #: The rows as the user has them.
    examples: Sequence[object]
    #: The same rows, as `reference.call_model` takes them, on the CPU.
    inputs: Mapping[str, object]
    #: For each row, where a COCO file gives them.
    truths: Sequence[TrueLabels] = ()


@dataclass(frozen=True)
class Draw:
    #: Examples that the model takes and can tell apart, each as a batch of one, in a random order.
    singles: Sequence[Batch]
    #: By cause, how many of the drawn examples the model cannot take.
    skipped: Mapping[str, int]
    #: How many examples were looked at: those that are kept, skipped or repeated.
    drawn: int


@dataclass(frozen=True)
class Data:
    calibration: Sequence[Batch]
    held_out: Sequence[Batch]
    #: As in `Draw`, for both parts together.
    skipped: Mapping[str, int]
    drawn: int


def load(
    subject: Subject,
    source: DataConfig | str,
    ranges: Mapping[str, AxisRange],
    batch_size: int,
    seed: int,
    most: int = 512,
) -> Data:
    """Read the data, and divide it into two thirds and one third that share no example.

    Args:
        subject: The model.
        source: The config's `data`, or only its `path`.
        ranges: The sizes into which inputs are cut or padded.
        batch_size: The rows of each batch. Examples that are left over are dropped.
        seed: Decides which examples are drawn, and into which part.
        most: How many examples to take, unless three batches need more.

    Raises:
        InputError: The data cannot be read, can be read in two ways, or too little of it fits the model.
    """
    data = DataConfig.model_validate(source)
    reference.seed_everything(seed, "layout")
    layout = layout_of(subject, ranges)
    encode = encoder_of(subject, layout, data)
    least = max(_LEAST_EXAMPLES, _LEAST_BATCHES * batch_size)
    found = draw(data, encode, layout, batch_size, seed, least, max(most, least))
    parts = (batched(part, encode, batch_size) for part in _divided(found.singles, batch_size))
    calibration, held_out = ([_with_truths(batch, subject, data) for batch in part] for part in parts)
    _assert_runs(subject, data.path, calibration[0])
    return Data(calibration, held_out, found.skipped, found.drawn)


def _with_truths(batch: Batch, subject: Subject, data: DataConfig) -> Batch:
    return Batch(batch.examples, batch.inputs, photos.true_labels_of(batch.examples, batch.inputs, subject, data))


def encoder_of(subject: Subject | None, layout: Layout, data: DataConfig) -> Encode:
    """The program's steps before the model, the family's own encoding of examples, or else the default one.

    Raises:
        InputError: The config says how to prepare inputs that the family prepares itself.
    """
    own = subject.encode if subject else None
    steps = subject.preprocessing if subject else None
    if not (own or steps):
        return functools.partial(tensors.encode, layout, data)
    for key in ("features", "normalize", "resize"):
        if getattr(data, key):
            raise InputError(f"data.{key} is set, but this model's own processor prepares its inputs.", "Leave it out.")
    if steps:
        return functools.partial(photos.encode, steps)
    assert own is not None
    return lambda examples: own(examples, layout.ranges)


def draw(data: DataConfig, encode: Encode, layout: Layout, batch_size: int, seed: int, least: int, most: int) -> Draw:
    """From `least` to `most` distinct examples that the model takes.

    Raises:
        InputError: The data cannot be read, can be read in two ways, or too little of it fits the model.
    """
    with naming_the_setting(data):
        found = _encoded(_examples(data, layout, batch_size, seed, most), encode, least, most)
    _assert_enough(data.path, found, least)
    assert_few_skipped(data.path, found.skipped, found.drawn)
    return found


def warn_of_skipped(source: str, skipped: Mapping[str, int]) -> None:
    """For the first step that reads the data, since each later one skips the same examples."""
    if skipped:
        logger.warning("%d examples in %s are skipped: %s", sum(skipped.values()), source, _causes(skipped))


def _encoded(examples: Iterable[object], encode: Encode, least: int, most: int) -> Draw:
    kept: dict[bytes, Batch] = {}
    skipped: collections.Counter[str] = collections.Counter()
    size = 0
    drawn = 0
    for example in examples:
        copies = example.copies if isinstance(example, TableRow) else 1
        drawn += copies
        try:
            coco_labels.assert_fit(example)
            inputs = _on_cpu(encode([example]))
        except (EnginesmithError, MemoryError, ImportError):
            raise
        except Exception as error:  # noqa: BLE001 (a library's message might quote the example)
            skipped[str(error) if isinstance(error, Unfit) else f"encoding it raises {type(error).__name__}"] += copies
            continue
        # Rows that differ only in an id, or past the length that the model reads, are the same example.
        key = digest(inputs)
        if key in kept:
            continue
        kept[key] = Batch([example], inputs)
        size += sum(tensor.nbytes for tensor in reference.tensors_in([inputs, example]))
        if len(kept) == most or (size > _MAX_BYTES and len(kept) >= least):
            break
    return Draw(list(kept.values()), dict(skipped), drawn)


def assert_few_skipped(source: str, skipped: Mapping[str, int], drawn: int) -> None:
    """Refuse data of which so much is skipped that a figure from the rest no longer speaks for it.

    Args:
        source: What to call the data in the error.
        skipped: By cause, how many examples are skipped.
        drawn: How many were looked at, with those.

    Raises:
        InputError: More than `MOST_SKIPPED` of them are skipped.
    """
    count = sum(skipped.values())
    if count > MOST_SKIPPED * drawn:
        raise InputError(
            f"{count} of {drawn} examples drawn from {source} are skipped: {_causes(skipped)}. "
            f"With more than {MOST_SKIPPED:.0%} skipped, the rest do not speak for the data.",
            "Repair those examples, or take them out if the model will never meet their like.",
        )


def _assert_enough(source: str, found: Draw, least: int) -> None:
    count = len(found.singles)
    if found.skipped and not count:
        raise InputError(
            f"no example in {source} fits the model: {_causes(found.skipped)}.",
            "Give data of the kind that it takes, or a FILE.py:FUNCTION that gives its inputs.",
        )
    if count >= least:
        return
    cause = f"{source} has {count} distinct examples that fit the model, and {least} are needed."
    if found.skipped:
        cause += f" Skipped: {_causes(found.skipped)}."
    repeated = found.drawn - count - sum(found.skipped.values())
    if repeated:
        cause += f" {repeated} more repeat those."
    remedy = "Give more, or a smaller batch_size" if least > _LEAST_EXAMPLES else "Give more"
    raise InputError(cause, f"{remedy}: a few hundred serve best.")


def _causes(skipped: Mapping[str, int]) -> str:
    return "; ".join(f"{count} because {cause}" for cause, count in collections.Counter(skipped).most_common(3))


def batched(singles: Sequence[Batch], encode: Encode, batch_size: int) -> list[Batch]:
    """As many whole batches as the examples fill."""
    if batch_size == 1:
        return list(singles)
    rows = [single.examples[0] for single in singles]
    groups = (rows[end - batch_size : end] for end in range(batch_size, len(rows) + 1, batch_size))
    return [Batch(group, _on_cpu(encode(group))) for group in groups]


def _divided(singles: Sequence[Batch], batch_size: int) -> tuple[Sequence[Batch], Sequence[Batch]]:
    """The frames of an episode are nearly alike, so they stay together wherever each part then fills a batch."""
    wanted = round(len(singles) // batch_size / 3) * batch_size
    rows = (single.examples[0] for single in singles)
    episodes = [str(row.get("episode_index")) if isinstance(row, Mapping) else "" for row in rows]
    held = set[str]()
    count = 0
    for episode, size in collections.Counter(episodes).items():
        if (count < batch_size or count + size / 2 <= wanted) and count + size <= len(singles) - batch_size:
            held = held | {episode}
            count = count + size
    if count < batch_size:
        return singles[wanted:], singles[:wanted]
    # In the order of the episodes, since the search divides the calibration part once more.
    pairs = sorted(zip(singles, episodes, strict=True), key=lambda pair: pair[1])
    calibration = [single for single, episode in pairs if episode not in held]
    return calibration, [single for single, episode in pairs if episode in held]


def _examples(data: DataConfig, layout: Layout, batch_size: int, seed: int, most: int) -> Iterable[object]:
    if not files.is_code(data.path):
        return examples.from_files(data, seed, most)
    return examples.from_function(data, functools.partial(tensors.unbatched, layout=layout), batch_size, seed, most)


def _on_cpu(inputs: Mapping[str, object]) -> dict[str, object]:
    return reference.map_tensors(dict(inputs), torch.Tensor.cpu)


def digest(inputs: Mapping[str, object]) -> bytes:
    flat, template = structure.flatten_arguments(inputs)
    total = hashlib.sha256(repr((template, [tensor.shape for tensor in flat.values()])).encode())
    for tensor in flat.values():
        total.update(raw_bytes(tensor))
    return total.digest()


def _assert_runs(subject: Subject, data: str, batch: Batch) -> None:
    device = reference.device_of(subject.model)
    try:
        reference.call_model(subject, reference.map_tensors(batch.inputs, lambda tensor: tensor.to(device)))
    except MemoryError:
        raise
    except Exception as error:  # noqa: BLE001 (its message might quote the example)
        raise InputError(
            f"the model raises {type(error).__name__} on the examples in {data}, though it runs on its sample.",
            "Check that their values, such as token ids, are ones that it takes.",
        ) from None
