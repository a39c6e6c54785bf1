"""Reading a recipe's listings, of which any may be damaged."""

from pathlib import Path

from xtrain_dagster.base.errors import UsageError, XtrainError, cause_of
from xtrain_dagster.releases.history import Damaged, Snapshot, State
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import LISTING, Release
from xtrain_dagster.releases.state_file import folder_name, folder_numbers


def read_listings(root: Path, state: State) -> Snapshot:
    """Those of the releases that `state` counts."""
    releases, damaged = [], {}
    for number in sorted(n for n in folder_numbers(root) if 0 < n <= state.latest):
        folder = root / folder_name(number)
        try:
            release = Release.read(folder / LISTING)
            if release.number != number:
                raise ValueError(f"it is that of release {release.number}")
            releases.append(release)
        except UsageError as error:  # A newer xtrain wrote it.
            damaged[number] = _damaged(folder, str(error))
        except (OSError, ValueError) as error:
            if folder.exists():
                what = f"damaged ({cause_of(error)})" if (folder / LISTING).exists() else "missing"
                problem = f"{folder / LISTING} is {what}. Restore it from a backup."
                damaged[number] = _damaged(folder, problem)
    return Snapshot(releases=tuple(releases), state=state, damaged=damaged)


def _damaged(folder: Path, problem: str) -> Damaged:
    try:
        receipt = read_receipt(folder)
    except XtrainError:
        return Damaged(problem=problem)
    return Damaged(
        problem=problem,
        weights=receipt.weights,
        checkpoint=receipt.stages["checkpoint"].identity,
        entries={name: stage.key for name, stage in receipt.stages.items()},
        parent=(receipt.parent.recipe, receipt.parent.release) if receipt.parent else None,
    )
