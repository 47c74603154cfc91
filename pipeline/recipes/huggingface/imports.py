"""Importing transformers' models in less time."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers


def share_source_scan() -> None:
    """Spare `transformers.models` the half second in which it reads all its source files again.

    `import transformers` has just read them, and has cached the result under another spelling of the same path.
    """
    utilities: Any = transformers.utils.import_utils
    scan = getattr(utilities, "create_import_structure_from_path", None)
    models = Path(transformers.__file__).parent / "models"
    if scan is not None and hasattr(scan, "cache_info"):
        utilities.create_import_structure_from_path = lambda path: scan(
            models if Path(path) == models / "__init__.py" else path
        )
