"""Having a model's server ask for a key, since any web page can reach a port on loopback."""

from pathlib import Path

from xtrain_dagster.inference.standalone import xtrain_key

MIDDLEWARE = Path(xtrain_key.__file__)
KEY_VARIABLE = xtrain_key.VARIABLE
TRANSFORMERS = "transformers.cli.transformers"


def keyed(command: list[str], key: str) -> list[str]:
    """Run it with `key` in KEY_VARIABLE, and with the folder of MIDDLEWARE on PYTHONPATH."""
    if command[0] == "vllm":
        return [*command, "--middleware", f"{MIDDLEWARE.stem}.{xtrain_key.RequireKey.__name__}"]
    if "sglang.launch_server" in command:
        return [*command, "--api-key", key]
    at = command.index(TRANSFORMERS)
    return [*command[:at], "xtrain_dagster.inference.keyed_transformers", *command[at + 1 :]]
