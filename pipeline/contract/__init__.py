"""What a bundle promises, and the validators that hold it to that. Standard library only."""

from pipeline.contract.deployment import (
    assert_engine_bundle_present,
    assert_engine_matches_policy,
    assert_exec_horizon_within_model,
    assert_grid_thw_matches,
    resolve_batch_size,
)
from pipeline.contract.metadata import EXPORT_METADATA_SCHEMA_VERSION
from pipeline.contract.validation import REQUIRED_EXPORT_METADATA_KEYS, load_export_metadata, validate_export_metadata

__all__ = [
    "EXPORT_METADATA_SCHEMA_VERSION",
    "REQUIRED_EXPORT_METADATA_KEYS",
    "assert_engine_bundle_present",
    "assert_engine_matches_policy",
    "assert_exec_horizon_within_model",
    "assert_grid_thw_matches",
    "load_export_metadata",
    "resolve_batch_size",
    "validate_export_metadata",
]
