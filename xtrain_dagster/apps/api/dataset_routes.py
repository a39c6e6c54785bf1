"""The routes of data sets, in both dialects."""

import base64
import uuid
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query
from pydantic import Field, JsonValue

from xtrain_dagster.apps.api import wire
from xtrain_dagster.apps.api.classic import TrainEvalDataset
from xtrain_dagster.apps.api.datasets import Dataset, Datasets, Rows
from xtrain_dagster.apps.api.job_routes import Server
from xtrain_dagster.base.record import Record

ROWS_ROUTE = "/v1/datasetio/iterrows"

router = APIRouter(tags=["data sets"])


class RowsSource(wire.Body):
    type: Literal["rows"]
    rows: Rows


class UriSource(wire.Body):
    type: Literal["uri"]
    uri: wire.Url


class Registration(wire.Body):
    purpose: Literal["post-training/messages", "eval/question-answer", "eval/messages-answer"]
    source: Annotated[RowsSource | UriSource, Field(discriminator="type")]
    dataset_id: wire.Name | None = None
    metadata: dict[str, JsonValue] | None = None


class ClassicRegistration(wire.Body):
    uuid: wire.Name
    dataset: TrainEvalDataset


class DatasetName(wire.Body):
    dataset_uuid: wire.Name


class Described(Record):
    identifier: str
    type: Literal["dataset"] = "dataset"
    provider_id: str = "xtrain"
    provider_resource_id: str
    purpose: str
    source: RowsSource | UriSource
    metadata: dict[str, JsonValue]


class DatasetList(Record):
    data: list[Described]


class Page(Record):
    data: Rows
    has_more: bool
    url: str


@router.post("/datasets/create")
def classic_create(body: ClassicRegistration, settings: Server) -> None:
    given = body.dataset
    dataset = Dataset(
        identifier=body.uuid,
        uri=given.content_url,
        columns={**given.columns},
        metadata=given.metadata or {},
    )
    Datasets(settings).add(dataset, "dataset.content_url")


@router.get("/datasets/get")
def classic_get(dataset_uuid: str, settings: Server) -> TrainEvalDataset:
    datasets = Datasets(settings)
    dataset = datasets.get(dataset_uuid)
    if (url := dataset.uri) is None and (rows := datasets.source(dataset_uuid, "").stored):
        url = f"data:application/jsonl;base64,{base64.b64encode(rows.read_bytes()).decode()}"
    fields = {"columns": dataset.columns, "content_url": url, "metadata": dataset.metadata}
    return TrainEvalDataset.model_validate(fields)


@router.post("/datasets/get")
def classic_get_by_post(body: DatasetName, settings: Server) -> TrainEvalDataset:
    return classic_get(body.dataset_uuid, settings)


@router.post("/datasets/delete")
def classic_delete(body: DatasetName, settings: Server) -> None:
    Datasets(settings).delete(body.dataset_uuid)


@router.post("/v1/datasets")
def register(body: Registration, settings: Server) -> Described:
    source = body.source
    dataset = Dataset(
        identifier=body.dataset_id or f"dataset-{uuid.uuid4()}",
        purpose=body.purpose,
        uri=source.uri if isinstance(source, UriSource) else None,
        metadata=body.metadata or {},
    )
    rows = source.rows if isinstance(source, RowsSource) else None
    Datasets(settings).add(dataset, "source.uri", rows)
    return _described(dataset, rows)


@router.get("/v1/datasets")
def datasets(settings: Server) -> DatasetList:
    """In place of rows that came with a request, this gives the route that reads them."""
    return DatasetList(data=[_described(each, None) for each in Datasets(settings).all()])


@router.get("/v1/datasets/{dataset_id:path}")
def retrieve(dataset_id: str, settings: Server) -> Described:
    datasets = Datasets(settings)
    dataset = datasets.get(dataset_id)
    rows, more = datasets.page(dataset_id, 0, None) if dataset.uri is None else (None, False)
    return _described(dataset, None if more else rows)


@router.delete("/v1/datasets/{dataset_id:path}")
def unregister(dataset_id: str, settings: Server) -> None:
    Datasets(settings).delete(dataset_id)


@router.get(ROWS_ROUTE + "/{dataset_id:path}")
def iterrows(
    dataset_id: str,
    settings: Server,
    start_index: Annotated[int, Query(ge=0, le=10**15)] = 0,
    limit: Annotated[int, Query(ge=-1)] = -1,
) -> Page:
    rows, more = Datasets(settings).page(dataset_id, start_index, None if limit < 0 else limit)
    return Page(data=rows, has_more=more, url=_rows_url(dataset_id))


def _described(dataset: Dataset, rows: Rows | None) -> Described:
    source: RowsSource | UriSource
    if rows is None:
        source = UriSource(type="uri", uri=dataset.uri or _rows_url(dataset.identifier))
    else:
        source = RowsSource(type="rows", rows=rows)
    return Described(
        identifier=dataset.identifier,
        provider_resource_id=dataset.identifier,
        purpose=dataset.purpose,
        source=source,
        metadata=dataset.metadata,
    )


def _rows_url(identifier: str) -> str:
    return f"{ROWS_ROUTE}/{quote(identifier, safe='')}"
