"""AMD cards: the topology says which can be opened and in what order, and amd-smi adds the rest."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from xtrain_dagster.base.device import Device
from xtrain_dagster.runtime.cards import amd_smi
from xtrain_dagster.runtime.cards.card import Card, allowed_by
from xtrain_dagster.runtime.cards.topology import TopologyNode, gpu_nodes


def rocm_cards(root: Path, built_for: str | None) -> list[Card] | None:
    """None where neither source knows. `built_for` is the ROCm release that torch names."""
    tool, nodes = amd_smi.program(), gpu_nodes(root)
    if nodes == []:
        return []
    listed = amd_smi.listed_cards(tool) if tool else []
    version = built_for or (amd_smi.rocm_version(tool) if tool else None) or _installed_version()
    if nodes:
        found = [_from_node(node, listed, version) for node in nodes]
    elif listed:
        ordered = sorted(listed, key=lambda each: (each.node or 0, each.index))
        found = [_from_listing(each, version) for each in ordered]
    else:
        return None
    # ROCR filters first, and the HIP or CUDA variable then indexes what is left.
    found = allowed_by("ROCR_VISIBLE_DEVICES", found)
    found = [replace(card, selector=str(at)) for at, card in enumerate(found)]
    hip_only = {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & set(os.environ)
    return allowed_by("HIP_VISIBLE_DEVICES" if hip_only else "CUDA_VISIBLE_DEVICES", found)


def _from_node(node: TopologyNode, listed: list[amd_smi.Listed], version: str | None) -> Card:
    """amd-smi numbers cards in another order than HIP does."""
    same = [each for each in listed if each.node == node.number]
    same = same or [each for each in listed if each.address == node.address]
    known = same[0] if same else amd_smi.Listed(0, None, None, None, None, None)
    arch = node.arch or known.arch
    device = Device(
        kind="rocm",
        name=node.name or known.name or f"AMD {arch or 'GPU'}",
        arch=arch,
        # amd-smi gives a partition its whole card's memory, and an APU only what is set aside.
        memory_bytes=node.memory_bytes or known.memory_bytes,
        rocm_version=version,
    )
    # Machines that share a home folder have their cards at the same addresses.
    name, index = f"rocm-{node.uuid or node.address}-{node.number}", known.index if same else None
    return Card(device, name, uuid=node.uuid, smi_index=index, sysfs=node.sysfs)


def _from_listing(listed: amd_smi.Listed, version: str | None) -> Card:
    device = Device(
        kind="rocm",
        name=listed.name or f"AMD {listed.arch or 'GPU'}",
        arch=listed.arch,
        memory_bytes=listed.memory_bytes,
        rocm_version=version,
    )
    number = listed.index if listed.node is None else listed.node
    return Card(device, f"rocm-{listed.address or 'card'}-{number}", smi_index=listed.index)


def _installed_version() -> str | None:
    with suppress(OSError):
        return (
            (amd_smi.rocm_root() / ".info" / "version")
            .read_text(encoding="utf-8")
            .strip()
            .partition("-")[0]
        )
    return None
