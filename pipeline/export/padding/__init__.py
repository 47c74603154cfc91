"""Fixed shapes for sizes that depend on values, as after `x[mask]`, `nonzero` or `nms`.

Each such size gets a bound, which follows from what made it, and a tensor that holds its true count. A tensor has the
bound as its size. Its true rows come first, and the rest may hold anything, so each operator that reads across rows
has a rule. `replay` runs a traced graph by those rules, and is traced in its place.

`export/trace.py` comes in by `tracing.export_with_selections`, `needs.needs_padding` and `replay.PaddedReplay`.
"""
