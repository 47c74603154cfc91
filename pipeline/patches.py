"""Every patch of another library: what it replaces, why, and the release that needs it.

Nothing else in the package sets an attribute of another library's module or class. A replacement lies with the code
that uses it. Standing in for the methods of one model is no patch: that is `wiring/calls.py`.
"""

from __future__ import annotations

import contextlib
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.errors import StageError

#: Patches that ended in another order than they began would leave one of them in place.
_lock = threading.RLock()


@dataclass(frozen=True)
class Patch:
    #: Each is `module:attribute` or `module:Class.attribute`.
    places: tuple[str, ...]
    #: The latest release that is known to need it.
    needed_by: str
    reason: str
    #: Whether only a model that has imported the module can call it, so that it is not imported for the patch.
    only_if_imported: bool = False


# Of torch's tracer and exporter. The replacements are in `export/torch*_private.py` and `export/conversions.py`.

FLOOR_DIVISION_GUARD = Patch(
    ("torch.fx.experimental.symbolic_shapes:ShapeEnv._simplify_floor_div",),
    "torch 2.13",
    "To round a float of a size such as `n // 2`, it would needlessly assume the example's remainder.",
)
SLICE_BOUND = Patch(
    ("torch._subclasses.fake_impls:_compute_slice_index",),
    "torch 2.13",
    "Where it cannot tell the sign of a slice's bound, it takes the result's size to depend on values.",
)
DATA_DEPENDENT_ERROR = Patch(
    ("torch.fx.experimental.symbolic_shapes:ShapeEnv._make_data_dependent_error",),
    "torch 2.13",
    "A model may catch this error, and nothing else would show that the trace has left out a branch.",
)
BRANCH_ON_A_SIZE = Patch(
    ("torch.fx.experimental.sym_node:SymNode.guard_bool",),
    "torch 2.13",
    "It takes neither side of `if boxes.numel() == 0`, which nearly all code after a selection asks.",
)
LEAST_OF_A_NEW_SIZE = Patch(
    ("torch._library.fake_impl:FakeImplCtx.create_unbacked_symint",),
    "torch 2.13",
    "With it, torchvision has the tracer assume that `nms` keeps two boxes or more.",
)
TRACEBACK_FRAMES = Patch(
    ("torch.fx.proxy:TracerBase._filter_traceback_frames",),
    "torch 2.13",
    "A node would name only lines of `forward` methods, so a refusal would miss one in another function.",
)
DECOMPOSITION = Patch(
    ("torch.onnx._internal.exporter._fx_passes:decompose_with_registry",),
    "torch 2.13",
    "It takes no decompositions of ours, and its own would come after them and bring back operators that need a fix. "
    "It also traces every graph a second time, which is a sixth of a small model's build.",
)
TRANSLATION_REGISTRY = Patch(
    ("torch.onnx._internal.exporter._registration:ONNXRegistry.from_torchlib",),
    "torch 2.13",
    "It parses all 550 of onnxscript's translations for each graph, which is a tenth of a small model's build.",
)
INT_OF_A_SIZE = Patch(
    ("torch:SymInt.__int__", "torch:SymFloat.__int__"),
    "torch 2.13",
    "`int(size)` fixes the size, and only this method can tell which module called it.",
)

# Of functions that a model calls, while it is traced. Search `export/` for the name.

CAUSAL_MASK_DETECTION = Patch(
    ("torch.nn.modules.transformer:_detect_is_causal_mask",),
    "torch 2.13",
    "nn.Transformer reads its mask's values to choose a faster kernel.",
)
BATCHED_NMS = Patch(
    ("torchvision.ops.boxes:batched_nms.__code__",),
    "torchvision 0.26",
    "It chooses its method by the number of boxes, and may loop over classes. Callers import the function itself.",
    only_if_imported=True,
)
BOXES_MOVED_APART = Patch(
    ("torchvision.ops.boxes:_batched_nms_coordinate_trick",),
    "torchvision 0.26",
    "It moves each class's boxes by thousands of pixels in their own type, which ruins them in fp16 or bf16.",
    only_if_imported=True,
)
CONJ = Patch(
    ("torch:conj", "torch:Tensor.conj"), "torch 2.13", "It only sets a flag on a view, which a graph cannot hold."
)
COMPLEX_MEAN = Patch(
    ("torch:mean", "torch:Tensor.mean"),
    "torch 2.13",
    "On complex numbers, the tracer would fix the length that it divides by.",
)
SQRT = Patch(("math:sqrt",), "torch 2.13", "It would turn a length into a plain number.")
MIN_AND_MAX = Patch(
    ("torch._export.non_strict_utils:_tensor_min_max",),
    "torch 2.13",
    "It stands in for Python's `min` and `max`, and would branch on floats that follow from sizes.",
)
EYE = Patch(("torch:eye",), "torch 2.13", "It would fix a length.")
AS_TENSOR = Patch(("torch:as_tensor", "torch:asarray"), "torch 2.13", "It would fix the sizes that it is given.")
NEW_TENSOR = Patch(("torch:Tensor.new_tensor",), "torch 2.13", AS_TENSOR.reason)
RESIZING = Patch(
    tuple(
        f"torch._C._nn:{kernel}"
        for kernel in (
            *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
            *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
            *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
            *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
        )
    ),
    "torch 2.13",
    "It would fix a factor that follows from a size. Users import `interpolate`, which calls it, by name.",
)
LINSPACE = Patch(
    ("torch:linspace",), "torch 2.13", "It would fix a length, and its stock form rounds otherwise than PyTorch."
)
ISTFT = Patch(("torch:istft",), "torch 2.13", "It reads the window's values, and has no stock translation.")
MAX_POOL_1D = Patch(("torch:max_pool1d",), "torch 2.13", "It would fix the length.")
POOLING = Patch(
    (*(f"torch.nn.functional:avg_pool{rank}d" for rank in (1, 2, 3)), "torch:max_pool2d", "torch:max_pool3d"),
    "torch 2.13",
    "It would fix a size that serves as its window's.",
)
ADAPTIVE_AVG_POOL_1D = Patch(
    ("torch.nn.functional:adaptive_avg_pool1d",), "torch 2.13", "It would fix the size of its result."
)
FLOOR_DIVISION = Patch(
    ("torch:SymInt.__floordiv__", "torch:SymFloat.__floordiv__"),
    "torch 2.13",
    "Torch rounds the quotient down, and Python takes the remainder off first: `1 // 0.1` is 9.",
)
REFLECTED_FLOOR_DIVISION = Patch(
    ("torch:SymInt.__rfloordiv__", "torch:SymFloat.__rfloordiv__"), "torch 2.13", FLOOR_DIVISION.reason
)
RECURRENT_LAYERS = Patch(
    ("torch.nn:RNN.forward", "torch.nn:LSTM.forward", "torch.nn:GRU.forward"),
    "torch 2.13",
    "The tracer would unroll it for one length, and the stock translations know no packing and no projection.",
)
PACK = Patch(
    ("torch:_VF._pack_padded_sequence",),
    "torch 2.13",
    "It reads the lengths. Users import the public function by name, so only this one that it calls can be replaced.",
)
UNPACK = Patch(("torch:_VF._pad_packed_sequence",), "torch 2.13", PACK.reason)
GROUPED_PRODUCT = Patch(("torch:_grouped_mm",), "torch 2.13", "ONNX has no product by groups of rows.")
EXPERTS_PRODUCT = Patch(
    ("transformers.integrations.moe:_grouped_mm",),
    "transformers 5.27",
    "Where it does not call torch's product by groups of rows, it calls an operator of its own, which ONNX lacks too.",
    only_if_imported=True,
)
MASK_BY_VMAP = Patch(
    ("transformers.masking_utils:_vmap_expansion_sdpa",),
    "transformers 5.27",
    "It makes a mask with a rule of the model's own, such as Gemma 3's for pictures, with `vmap`, which is not traced.",
    only_if_imported=True,
)

RESIZED_SIZE = Patch(
    (
        "torchvision.transforms.functional:_compute_resized_output_size",
        "torchvision.transforms.v2.functional._geometry:__compute_resized_output_size",
    ),
    "torchvision 0.26",
    "It branches on which edge is the shorter, even for a fixed size, so a trace would hold for one way up only.",
    only_if_imported=True,
)

FROM_NUMPY = Patch(
    ("torch:from_numpy",), "torch 2.13", "No function mode sees it, and a program's trace must know its constants."
)

# Outside a trace.

LINEAR_WITHIN_ATTENTION = Patch(
    ("torch.nn.functional:linear",),
    "torch 2.13",
    "No function mode sees the calls within `multi_head_attention_forward`, whose weights may be quantized.",
)
PILLOW_RESIZE = Patch(
    ("PIL.Image:Image.resize",),
    "transformers 5.27",
    "An image processor's settings do not say how it resizes, and only this call shows that for every class.",
)
CACHED_BYTECODE = Patch(
    ("importlib.machinery:SourceFileLoader.get_code",),
    "Python 3.12",
    "It trusts a `.pyc` while the source's size and mtime stand, and so can run stale code.",
)
BACKBONE_WEIGHTS = Patch(
    ("transformers:Qwen3VLForConditionalGeneration.from_pretrained",),
    "Isaac-GR00T at commit 65cc4a1",
    "Its model's constructor loads the backbone's weights, and has no argument against that.",
)
POLICY_WEIGHTS = Patch(
    ("transformers:AutoModel.from_pretrained",),
    "Isaac-GR00T at commit 65cc4a1",
    "`Gr00tPolicy` loads the checkpoint's weights and moves them, which a parameter without values does not survive.",
)
#: By the type of the policy.
FLOW_NETWORKS = {
    policy: Patch(
        (f"lerobot.policies.{policy}.modeling_{policy}:{network}",),
        "lerobot 0.6",
        "A policy's constructor builds its networks at full size, though the engines replace them all.",
    )
    for policy, network in (("smolvla", "VLAFlowMatching"), ("pi0", "PI0Pytorch"), ("pi05", "PI05Pytorch"))
}


@contextlib.contextmanager
def applied(patch: Patch, replacement_of: Callable[[Any], object]) -> Iterator[None]:
    """Within the block, each of a patch's places holds its replacement. Other threads' patches wait.

    Args:
        patch: One of this module's.
        replacement_of: Gets what a place holds, and gives what it is to hold.

    Raises:
        StageError: The installed library lacks a place.
    """
    from unittest import mock

    with _lock, contextlib.ExitStack() as stack:
        for owner, name in attributes_of(patch):
            original = getattr(owner, name)
            if name == "__code__":  # `mock` would delete it afterwards.
                stack.callback(setattr, owner, name, original)
                setattr(owner, name, replacement_of(original))
            else:
                stack.enter_context(mock.patch.object(owner, name, replacement_of(original)))
        yield


def apply_for_good(patch: Patch, replacement_of: Callable[[Any], object]) -> None:
    """As `applied`, for the rest of this process."""
    for owner, name in attributes_of(patch):
        setattr(owner, name, replacement_of(getattr(owner, name)))


def attributes_of(patch: Patch) -> list[tuple[object, str]]:
    """The owner and the name of each place. Raises `StageError` if one is gone."""
    attributes = []
    for place in patch.places:
        module, _, path = place.partition(":")
        if patch.only_if_imported and module not in sys.modules:
            continue
        outer, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{outer}")
            getattr(owner, name)
        except (AttributeError, ModuleNotFoundError) as error:
            if isinstance(error, ModuleNotFoundError) and not f"{module}.".startswith(f"{error.name}."):
                raise  # The module is there, and needs a package that is not.
            raise StageError(
                f"the installed {module.partition('.')[0]} has no {module}.{path}, which enginesmith must patch.",
                f"Use {patch.needed_by}, or upgrade enginesmith.",
            ) from error
        attributes.append((owner, name))
    return attributes
