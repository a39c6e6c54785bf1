"""A release on the engine that its gate would score it with on a device."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.home import Home
from xtrain_dagster.inference.engine import Engine
from xtrain_dagster.inference.programs import find_program
from xtrain_dagster.pipeline.released_model import ReleasedModel
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.released import gpu_dtype
from xtrain_dagster.stages.asking.engines import Loading, context_of, open_engine


class ReleaseEngine(NamedTuple):
    engine: Engine
    context: int
    """The most tokens of a prompt and its answer."""


@contextmanager
def release_engine(
    model: ReleasedModel, device: Device, say: Callable[[str], None], *, uses_vllm: bool = True
) -> Iterator[ReleaseEngine]:
    """Lease the device first. Meanwhile `xtrain gc` leaves the release's weights."""
    release, home = model.release, Home.from_environment()
    listing, weights = release.listing, release.weights
    folder = Path(str(weights.folder)).parent
    on_gpu = device.torch_name == "cuda"
    with ExitStack() as stack:
        stack.callback(Registry(folder.parent).hold(listing.number).release)
        loading = Loading(
            device=device,
            dtype=gpu_dtype(folder) if on_gpu else "float32",
            vllm=find_program("vllm") if on_gpu and uses_vllm else None,
            serve=release.bundle.serve,
            scratch=Path(tempfile.gettempdir()),
            log=home.logs / f"ask-{listing.recipe}.log",
            say=say,
        )
        engine = stack.enter_context(open_engine(weights, model.tokenizer, loading))
        yield ReleaseEngine(engine, context_of(weights, loading))
