"""The sizes of the outputs of a component that is given as a graph, and so has no formulas that a tracer could see."""

from __future__ import annotations

from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import axes_of, sizes_of
from pipeline.export import capture
from pipeline.export.program.whole_call import WholeCall


def output_ranges(whole: WholeCall, spec: ComponentSpec) -> dict[int | str, int | AxisRange]:
    """The range of each axis that only the outputs have, from calls with each of the inputs' axes at either end.

    It is empty for a component that is traced, and for one whose sizes may depend on values.
    """
    part = whole.subject.parts[spec.name]
    own = set(axes_of(spec.outputs)) - set(axes_of(spec.inputs))
    if not (part.graph and own) or part.has_sizes_by_values:
        return {}
    seen = []
    for index, sizes in enumerate(whole.plan):
        for call in capture.record(whole.subject, whole.draw(sizes, index), sizes).calls[spec.name]:
            seen.append(sizes_of(spec.outputs, {name: tensor.shape for name, tensor in call.outputs.items()}))
    ranges: dict[int | str, int | AxisRange] = {}
    for axis in own:
        lengths = [sizes[axis] for sizes in seen]
        ranges[axis] = AxisRange(min(lengths), lengths[0], max(lengths)) if len(set(lengths)) > 1 else lengths[0]
    return ranges
