"""The few routes of a running Ollama that publishing needs. None of them pulls or pushes."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from xtrain_dagster.stages.publish.wire import SendError, call, json_object

DEFAULT_PORT = 11434
THIS_MACHINE = re.compile(r"localhost|127\.[\d.]+|::1")


@dataclass(frozen=True)
class OllamaApi:
    url: str
    timeout: float

    def digest_of(self, name: str) -> str | None:
        """Of the model's manifest, so it changes with any part. None if there is no such model."""
        models = json_object(self._call("GET", "tags")).get("models", "")
        if not isinstance(models, list | None):
            raise SendError("it does not list its models as an Ollama does")
        named = (each for each in models or () if _in_full(each["name"]) == _in_full(name))
        return next((each["digest"] for each in named), None)

    def weights_of(self, name: str) -> set[str]:
        """The SHA-256 of the files that the model is made from."""
        modelfile = self.post("show", model=name).get("modelfile", "")
        return set(re.findall(r"(?m)^FROM .*sha256[-:]([0-9a-f]{64})$", modelfile))

    def has_blob(self, sha256: str) -> bool:
        try:
            self._call("HEAD", f"blobs/sha256:{sha256}")
        except SendError as error:
            if error.status == httpx2.codes.NOT_FOUND:
                return False
            raise
        return True

    def add_blob(self, sha256: str, pieces: Iterable[bytes], size: int) -> None:
        """Ollama refuses content that has another hash."""
        headers = {"Content-Length": str(size)}
        self._call("POST", f"blobs/sha256:{sha256}", content=pieces, headers=headers)

    def post(self, route: str, **body: Any) -> dict[str, Any]:
        answer = json_object(self._call("POST", route, json={**body, "stream": False}))
        if "error" in answer:
            raise SendError(f"it answered: {answer['error']}")
        return answer

    def create(self, name: str, definition: dict[str, Any]) -> None:
        """Unlike a copy, this removes the files of the model that it replaces."""
        if (status := self.post("create", model=name, **definition).get("status")) != "success":
            raise SendError(f"creating {name} ended with {status!r}", True, unanswered=True)

    def discard(self, name: str) -> None:
        """Also from memory. One that is left behind goes with the next try."""
        with suppress(SendError):
            self.post("generate", model=name, keep_alive=0)
        with suppress(SendError):
            self._call("DELETE", "delete", json={"model": name})

    def _call(self, method: str, route: str, **options: Any) -> httpx2.Response:
        base = httpx2.URL(self.url)
        url = base.copy_with(path=f"{base.path.rstrip('/')}/api/{route}")
        # A proxy that the environment names must not get what is meant for this machine.
        is_remote = not THIS_MACHINE.fullmatch(base.host)
        return call(method, str(url), self.timeout, trust_env=is_remote, **options)


def url_in_variable(value: str) -> str:
    """OLLAMA_HOST may lack the scheme, the host or the port, or name every interface."""
    scheme, separator, rest = value.rpartition("://")
    place, slash, path = rest.partition("/")
    place = re.sub(r"^(0\.0\.0\.0|\[::\]|)(?=:\d+$|$)", "127.0.0.1", place, count=1)
    if not separator and not re.search(r":\d+$", place):
        place += f":{DEFAULT_PORT}"
    return f"{scheme or 'http'}://{place}{slash}{path}"


def _in_full(name: str) -> str:
    name = name.lower().removeprefix("library/")
    return name if ":" in name else f"{name}:latest"
