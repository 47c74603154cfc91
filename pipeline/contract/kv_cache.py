"""A component that reads a KV cache and gives only what is new in it, which its runner writes in place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import Profile

#: The output `new.NAME` continues the input `past.NAME`. An input `cross.NAME` is the same at every step.
PAST = "past."
NEW = "new."
CROSS = "cross."
#: The mask of the cache's slots, which the input `attention_mask` continues. A free slot has 0.
PAST_MASK = "past_mask"
#: For each row, how many slots are taken. Only a graph that moves its free slots has it.
PAST_LENGTH = "past_length"
#: For each row, the places among the new tokens whose logits are wanted. A graph without it gives them all.
LOGITS_AT = "logits_at"
#: For a model that takes pictures. These two have a column for each of the first `IMAGE_LEN` new tokens.
IMAGE_FEATURES = "image_features"
TOKEN_TYPES = "token_type_ids"
IMAGE_LEN = "image_len"
#: Each new token's time, row and column, for a model that takes them in place of `position_ids`.
POSITIONS_3D = "position_ids_3d"
#: The inputs whose columns are new tokens.
TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids", POSITIONS_3D, IMAGE_FEATURES, TOKEN_TYPES)

#: The most tokens of a prompt in one call, where a model's results do not depend on how it is divided.
CHUNK = 512
#: With a profile of one token alone, TensorRT-RTX 1.7 stores the weights twice.
_MOST_IN_A_STEP = 2

FreeSlots = Literal["masked", "moved", "none"]


@dataclass(frozen=True)
class InPlaceCache:
    """What the export found out about the model. It is the wiring's `in_place`."""

    #: How the graph takes a cache that is not full. `masked`: the mask hides the rest. `moved`: it moves them before
    #: the first token, since distances count. `none`: the cache's size is the model's position, so it takes none.
    free_slots: FreeSlots
    #: The most tokens of one call into which a prompt is divided. `None` if it must not be.
    chunk: int | None = None
    #: Once a text grows beyond so many tokens, the model's `generate` computes its cache again.
    recomputed_after: int | None = None
    #: Whether a row's result depends on the other rows' lengths, so that a batch must not be divided.
    ties_rows: bool = False


def engine_profiles(spec: ComponentSpec, profile: Profile) -> list[Profile]:
    """What an engine is built with. For a component that generates: one profile for prompts, and one for steps."""
    if not spec.token_axes:
        return [profile]
    for_prompts: Profile = {}
    for_steps: Profile = {}
    for tensor in spec.inputs:
        prompt = for_prompts[tensor.name] = {point: list(shape) for point, shape in profile[tensor.name].items()}
        step = for_steps[tensor.name] = {point: list(shape) for point, shape in profile[tensor.name].items()}
        for index, axis in enumerate(tensor.shape):
            if axis == spec.token_axes[0] and prompt["opt"][index] == 1:
                prompt["opt"][index] = min(CHUNK, prompt["max"][index] // 2)
            if axis in spec.token_axes:
                step["opt"][index] = step["min"][index]
                step["max"][index] = max(step["min"][index], min(step["max"][index], _MOST_IN_A_STEP))
    return [for_prompts, for_steps]


def profile_index(spec: ComponentSpec, sizes: dict[str, int]) -> int:
    """Which of `engine_profiles` serves a call with these sizes of the axes."""
    return int(bool(spec.token_axes) and all(sizes[axis] <= _MOST_IN_A_STEP for axis in spec.token_axes or ()))
