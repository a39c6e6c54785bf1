"""`xtrain new-key`."""

import shlex

from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.output import print_lines


def new_key() -> None:
    """Start a new signing key, in the place of one that is lost for good.

    Example: xtrain new-key
    """
    from xtrain_dagster.stages.receipt.key_files import PUBLIC_KEY
    from xtrain_dagster.stages.receipt.keys import new_signing_key, trusted_keys

    home = Home.from_environment()
    key = new_signing_key(home)
    folder, trusted = key.path.parent, {each.id for each in trusted_keys(home)}
    lines = [f"Made {key.path}. Back it up, and hand out {folder / PUBLIC_KEY}."]
    used = {hash_file(path): path for path in sorted(home.releases.glob(f"*/[0-9]*/{PUBLIC_KEY}"))}
    for name in sorted(used.keys() - trusted):
        copy = ["cp", str(used[name]), str(folder / f"former-{name[:16]}.pub")]
        lines.append(
            f"Releases signed with {name[:16]} cannot be verified or sent until that key is "
            f"trusted. If it is the one that you handed out:\n  {shlex.join(copy)}"
        )
    print_lines(*lines)
