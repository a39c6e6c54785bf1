import os
import stat
import subprocess

from tests.product import built, run_here
from xtrain_dagster.base.home import Home


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def added_by_git(folder):
    for command in (["init"], ["add", "."], ["ls-files"]):
        listed = subprocess.check_output(["git", *command], cwd=folder, text=True)
    return listed.split()


def test_a_run_closes_the_home_and_hides_it_from_git_and_its_release_is_readable(released):
    home = released.folder / "home"
    (home / ".gitignore").unlink()
    home.chmod(0o755)  # As earlier versions left it.
    before = os.umask(0o077)
    try:
        built(run_here("tiny", overrides={"serve.port": 9001}))
    finally:
        os.umask(before)
    assert mode(home) == 0o700
    added = added_by_git(released.folder)
    assert "recipes/tiny.yaml" in added
    assert [name for name in added if name.startswith("home/")] == []
    release = home / "releases" / "tiny" / "0002"
    served = [release.parent, release, release / "model", release / "bundle" / "serve.sh"]
    assert {mode(path) & 0o555 for path in served} == {0o555}
    assert mode(release / "model" / "model.safetensors") == 0o644


def test_a_home_that_is_the_users_own_project_hides_only_what_is_xtrains(tmp_path):
    (tmp_path / ".gitignore").write_text("*.log")
    tmp_path.chmod(0o755)
    for _ in range(2):
        Home(tmp_path).make_private()
    for name in ("keys/signing.key", "train.py", "a.log"):
        (tmp_path / name).touch()
    assert added_by_git(tmp_path) == [".gitignore", "train.py"]
    assert (mode(tmp_path), mode(tmp_path / "keys")) == (0o755, 0o700)
    assert (tmp_path / ".gitignore").read_text().count("/keys/") == 1
