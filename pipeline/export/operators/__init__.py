"""Every fix to how an operator is exported. Search for the name of the operator; `table` says how to add one."""

# Importing a module enters its fixes in the table.
from pipeline.export.operators import (  # noqa: F401
    arithmetic,
    attention,
    factories,
    fourier,
    indexing,
    pooling,
    selections,
    shapes,
    sizes,
)

# Passes run in the order of their entry, and a cast would hide a literal.
from pipeline.export.operators import folding, dtypes  # noqa: F401  # isort: skip
