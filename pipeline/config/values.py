"""The types of a config's values, which take each of the ways that people write them."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from pipeline import plugins

#: Data-centre GPUs under the names that Ray gives them.
GPU_ARCHITECTURES = {
    "T4": "sm75",
    "A100": "sm80",
    "A10": "sm86",
    "A10G": "sm86",
    "A40": "sm86",
    "L4": "sm89",
    "L40": "sm89",
    "L40S": "sm89",
    "H100": "sm90",
    "H200": "sm90",
    "B200": "sm100",
}
_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "tensorrt_rtx": "tensorrt-rtx"}
_SPELLINGS |= {"int8_weights": "int8-weights"}


def _word(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    return _SPELLINGS.get(word, word)


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def listed(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _distinct(values: list[object]) -> list[object]:
    if repeated := [value for index, value in enumerate(values) if value in values[:index]]:
        raise ValueError(f"lists {repeated[0]} twice")
    return values


def _gpu(value: object) -> str:
    digits = (
        GPU_ARCHITECTURES.get(str(value).strip().upper(), str(value))
        .strip()
        .lower()
        .removeprefix("sm")
        .replace("_", "")
        .replace(".", "")
    )
    if not (digits.isascii() and digits.isdigit()):
        raise ValueError("should be a compute capability, such as sm89 or 8.9, or a data-centre GPU such as H100")
    return f"sm{digits}"


def _backend(name: str) -> str:
    if name != "auto" and name not in (known := plugins.registered("backend")):
        raise ValueError(f"should be auto, or a backend that is installed: {', '.join(known)}")
    return name


def one_of(*words: str) -> AfterValidator:
    def check(word: str) -> str:
        if word not in words:
            raise ValueError(f"should be one of {', '.join(words)}")
        return word

    return AfterValidator(check)


Word = BeforeValidator(_word)
Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Number, Field(ge=1, lt=2**31)]
Positive = Annotated[float, Number, Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, Number, Field(allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]
Precision = Annotated[Literal["tf32", "fp32", "fp16", "bf16"], Word]
BackendName = Annotated[str, Word, AfterValidator(_backend)]
Gpu = Annotated[str, BeforeValidator(_gpu)]
Listed = BeforeValidator(listed)
Distinct = AfterValidator(_distinct)
