"""Giving a release back the files that it has lost, to damage or to `xtrain gc`."""

from pathlib import Path

from xtrain_dagster.base.files import link_file
from xtrain_dagster.releases.access import make_readable
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.stages.publish.stages import PublishInputs
from xtrain_dagster.stages.receipt.contents import release_files
from xtrain_dagster.store.store import Store


def repair_files(release: Path, inputs: PublishInputs, store: Store) -> list[str]:
    """Hold its files against its receipt, and take the right ones from the store."""
    recorded, stored = read_receipt(release).files, release_files(inputs, inputs.receipt)
    doubtful = [
        name
        for name, (source, sha256) in stored.items()
        if recorded.get(name) == sha256
        and not ((release / name).is_file() and (release / name).samefile(source))
    ]
    present = [name for name in doubtful if (release / name).is_file()]
    hashes = store.digests([release / name for name in present]) if present else []
    sound = {name for name, sha256 in zip(present, hashes, strict=True) if sha256 == recorded[name]}
    repaired = [name for name in doubtful if name not in sound]
    for name in repaired:
        target = release / name
        # Outside the release, where a kill could leave a file that no receipt names.
        scratch = release.with_name(".repair")
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.unlink(missing_ok=True)
        link_file(stored[name].path, scratch)
        make_readable(scratch)
        scratch.replace(target)
    return repaired
