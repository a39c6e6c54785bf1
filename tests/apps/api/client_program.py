"""A user's program, run in the environment of either client. It prints what it was told."""

import json
import os
import sys
import time

from llama_stack_client import BadRequestError, ConflictError, LlamaStackClient

order = json.load(sys.stdin)
token = os.environ["TOKEN"]
if order["dialect"] == "classic":
    headers = {"Authorization": f"Bearer {token}"}
    client = LlamaStackClient(base_url=order["url"], default_headers=headers)
    jobs = client.post_training.jobs
    client.datasets.create(uuid="old", dataset=order["sft"]["dataset"])
    told = {"dataset": client.datasets.get(dataset_uuid="old").content_url}
    client.datasets.delete(dataset_uuid="old")
else:
    client = LlamaStackClient(base_url=order["url"], api_key=token)
    jobs = client.post_training.job
    names = [client.datasets.register(**each).identifier for each in order["datasets"]]
    told = {"dataset": client.datasets.iterrows(names[0], limit=2).data}
    assert {each.identifier for each in client.datasets.list()} >= set(names)


def plain(reply):
    return json.loads(reply.to_json(warnings=False))


def follow(job_uuid):
    seen = []
    while not seen or seen[-1] not in ("completed", "failed", "cancelled"):
        time.sleep(0.3)
        status = jobs.status(job_uuid=job_uuid)
        seen += [status.status] * (status.status not in seen)
    artifacts = jobs.artifacts(job_uuid=job_uuid)
    told[job_uuid] = {"seen": seen, "status": plain(status), "artifacts": plain(artifacts)}
    return told[job_uuid]["artifacts"]["checkpoints"]


def refused(kind, call, **arguments):
    try:
        call(**arguments)
    except kind:
        return True
    return False


sft, dpo, unwanted = order["sft"], order["dpo"], order["unwanted"]
checkpoints = follow(client.post_training.supervised_fine_tune(**sft).job_uuid)
dpo["finetuned_model"] = checkpoints[0]["path"]
follow(client.post_training.preference_optimize(**dpo).job_uuid)
jobs.cancel(job_uuid=client.post_training.supervised_fine_tune(**unwanted).job_uuid)
told["after_cancel"] = jobs.status(job_uuid=unwanted["job_uuid"]).status
told["listed"] = [job.job_uuid for job in jobs.list()]
clash = unwanted | {"job_uuid": sft["job_uuid"]}
told["refused"] = [
    refused(BadRequestError, jobs.status, job_uuid="nope"),
    refused(ConflictError, client.post_training.supervised_fine_tune, **clash),
]
if order["dialect"] == "classic":
    told["log"] = jobs.logs(job_uuid=sft["job_uuid"]).log_lines
print(json.dumps(told))
