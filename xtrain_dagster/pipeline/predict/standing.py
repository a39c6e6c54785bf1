"""A recipe's `predict` section: what it asks for, and whether its output is up to date."""

import shutil
from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_file, hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored
from xtrain_dagster.pipeline.predict.inputs import find_files
from xtrain_dagster.pipeline.predict.output import is_among
from xtrain_dagster.pipeline.predict.predicted import Predicted, Request
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.data.sources.local import with_digests
from xtrain_dagster.store.store import Store

PATH = "predict.path"


class LastPredicted(Stored):
    key: str
    predicted: Predicted
    digest: str | None = None
    """Of the output as it was written."""


class StandingRequest:
    """Raises UsageError while there is no input, or no live release."""

    def __init__(self, file: RecipeFile, home: Home) -> None:
        if (section := file.recipe.predict) is None:
            raise UsageError(
                f"{file.path} no longer has a predict section. Reload the definitions."
            )
        output = file.path.parent / Path(section.output).expanduser()
        for source in (file.recipe.data, *file.recipe.data.mix):
            if source.path and is_among(output, source.path, file):
                raise UsageError(f"predict.output: {output} would be trained on. Choose another.")
        live = Registry.of(home, file.name).usable()
        self.request = Request(
            path=section.path if "://" in section.path else str(file.resolve(section.path)),
            output=output,
            release=live.number,
            input_column=section.input_column,
            path_field=PATH,
            column_field="predict.input_column",
        )
        files = with_digests(find_files(self.request.path, PATH, file)[0], Store(home.store))
        contents = [(each.name, each.digest) for each in files]
        self.key = hash_value([section.model_dump(), contents, live.number, live.receipt])
        self.file = file
        self.note = home.recipes / file.name / "predicted.json"

    def done(self) -> Predicted | None:
        """An output that someone has corrected since stays as it is."""
        with suppress(OSError, ValueError):
            last = LastPredicted.read(self.note)
            if last.key == self.key and self.request.output.is_file():
                return last.predicted
        return None

    def remember(self, predicted: Predicted) -> None:
        digest = hash_file(self.request.output)
        LastPredicted(key=self.key, predicted=predicted, digest=digest).write(self.note)

    def keep_changed(self) -> list[str]:
        """Copies an output that someone has changed, before it is replaced. Gives a notice."""
        output, written = self.request.output, None
        with suppress(OSError, ValueError):
            written = LastPredicted.read(self.note).digest
        if not written or not output.is_file() or (digest := hash_file(output)) == written:
            return []
        copy = output.with_name(f"changed-{digest[:8]}-{output.name}")
        data = self.file.recipe.data
        paths = [self.request.path, *(each.path for each in (data, *data.mix) if each.path)]
        if any(is_among(copy, path, self.file) for path in paths):
            copy = copy.with_name(f".{copy.name}")  # A hidden file is not read.
        write_atomically(copy, output.read_bytes())
        shutil.copymode(output, copy)
        return [
            f"{output.name} had been changed, and is kept as {copy}. To hand its corrections "
            f"back: xtrain review {self.file.name} --read FILE"
        ]
