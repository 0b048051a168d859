"""What a job says of the files of --family."""

from reshard._core.checkpoint import Checkpoint
from reshard._core.facts import FamilyFiles
from reshard._models.catalog import catalog_of
from reshard._pipeline.goal import Goal


def with_own_families(source: Checkpoint, goal: Goal, own: FamilyFiles) -> Checkpoint:
    """Say which file describes the model, and warn of those that have no effect."""
    catalog, config = catalog_of(own), source.config
    model_type = config.values.get("model_type") if config else None
    found = catalog.find(model_type) if isinstance(model_type, str) else None
    if found in catalog.listed:
        source = source.note(f"Using the family {found.path}")
    why = f"{source.path} has no config.json. Pass --config"
    if config is not None:
        why = f"{config.path or 'the derived config'} has the model_type {model_type!r:.60}"
    idle = (listed for listed in catalog.listed if not found or listed not in found.lineage)
    return source.warn(
        *(
            f"--family {listed.path} has no effect: it is for {', '.join(listed.model_types)}, "
            f"and {why}."
            for listed in idle
        )
    )
