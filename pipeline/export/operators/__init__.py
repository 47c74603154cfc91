"""Every fix to how an operator is exported. Search for the name of the operator; `table` says how to add one."""

# Importing a module enters its fixes in the table.
from pipeline.export.operators import (  # noqa: F401
    arithmetic,
    attention,
    complex_numbers,
    einsum,
    exponentials,
    factories,
    fourier,
    indexing,
    integers,
    masks,
    pooling,
    recurrent,
    regions,
    resampling,
    selections,
    shapes,
    sizes,
    sorting,
    windows,
)

# Fixes run in the order of their entry: `routing` takes what `selections` leaves, and a cast would hide a literal.
from pipeline.export.operators import routing, reductions, folding, dtypes  # noqa: F401  # isort: skip
