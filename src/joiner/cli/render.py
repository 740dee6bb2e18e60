"""`joiner render`: a node's configuration as files.

Each folder is kept equal to its latest rendering, without touching files that others put there. It
lists what joiner wrote, as `sha256sum` would. The next rendering removes those of the listed files
that it doesn't write again, unless someone has edited them.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.text import Text

from joiner.cli.output import Format, announce, emit
from joiner.library.hardware import TopologyFlag, read_layout
from joiner.library.inputs import NO_INPUTS, Inputs
from joiner.library.results import write_file
from joiner.manifests import Manifests
from joiner.model.catalog import InstanceType
from joiner.model.cpuset import format_cpuset
from joiner.model.errors import InputError, Level, Notice, Origin
from joiner.model.frozen import FrozenMap
from joiner.model.labels import NODE_POOL
from joiner.model.node_classes import NodeClass, NodeClassRef
from joiner.model.node_config import Image, NodeConfig
from joiner.model.pools import NodePool
from joiner.model.requirements import Operator
from joiner.model.topology import Topology
from joiner.model.wording import printable
from joiner.node.configure import apply_profile, profile_for, unused
from joiner.node.labels import may_have, type_labels
from joiner.node.machine import Unfit, provision
from joiner.node.profile import Vendor
from joiner.node.render import (
    Hardware,
    Rendering,
    max_pods_for,
    render_config,
    render_node_class,
    render_profile,
    vendor_of,
)
from joiner.node.render.launch import Launch
from joiner.node.startup import startup_error

_FOLDER_NAME = re.compile(r"\w[-.\w]{0,252}", re.ASCII)

_LEDGER = ".joiner.sha256"


def render(
    inputs: Inputs = NO_INPUTS,
    *,
    out: Annotated[Path, Parameter(help="The folder to write to; each object gets one in it.")],
    instance_type: Annotated[str | None, Parameter(help="The machine, from the catalog.")] = None,
    topology: TopologyFlag = None,
    cpu_vendor: Annotated[
        Vendor | None, Parameter(help="Whose CPUs the kernel arguments are for.")
    ] = None,
    output: Format = "table",
) -> int:
    """Write the kubelet's, CRI-O's and the kernel's configuration, and each cloud's user data."""
    if instance_type and topology:
        raise InputError("give --instance-type or --topology, not both")
    manifests = inputs.read()
    measured = read_layout(topology) if topology else None
    renderer = _Renderer(inputs, manifests, instance_type, measured, cpu_vendor)
    notices = list(manifests.notices)
    folders: dict[str, dict[str, str]] = {}
    # All is rendered before anything is written, so a refusal leaves the folder as it was.
    for name, title, rendering in renderer.objects():
        folders[_free_folder(name, title, folders, notices)] = rendering.files
        notices += rendering.notices
    if not folders:
        raise InputError("the input has no node class, PerformanceProfile or KubeletConfiguration")
    for name, files in folders.items():
        notices += _write_folder(out, name, files)
    announce(dict.fromkeys(notices))
    paths = [str(out / name / path) for name, files in folders.items() for path in files]
    emit(output, lambda: {"files": paths}, lambda: Text("\n".join(map(printable, paths))))
    return 0


@dataclass(frozen=True)
class _Renderer:
    inputs: Inputs
    manifests: Manifests
    type_name: str | None
    topology: Topology | None
    vendor: Vendor | None

    def objects(self) -> Iterator[tuple[str, str, Rendering]]:
        """Each object's name, title and files."""
        partitioned = self.manifests.workload_partitioning
        for node_class in self.manifests.node_classes:
            ref = node_class.ref
            yield ref.name, f"{ref.kind} {ref.name}", self._with_pools(node_class)
        for profile in self.manifests.profiles:
            title = f"PerformanceProfile {profile.name}"
            hardware = self._hardware(apply_profile(self.manifests.default_config, profile), title)
            rendering = render_profile(profile, hardware, workload_partitioning=partitioned)
            pools = self.manifests.pools
            if pools and not any(may_have(pool, profile.node_selector) for pool in pools):
                rendering.notices.append(unused(profile))
            yield profile.name, title, rendering
        for plain in self.manifests.kubelet_configs:
            kind = "KubeletConfig" if plain.image is Image.OPENSHIFT else "KubeletConfiguration"
            title = f"{kind} {plain.name}".strip()
            config = apply_profile(plain, None, partitioned)
            rendering = render_config(config, None, self._hardware(config, title))
            yield plain.name or "kubelet", title, rendering

    def _with_pools(self, node_class: NodeClass) -> Rendering:
        pools = [pool for pool in self.manifests.pools if pool.node_class == node_class.ref]
        if len(pools) == 1:
            return self._node_class(node_class, pools[0])
        files, notices = self._node_class(node_class, None)
        for pool in pools:
            folder = _checked_name(pool.name, f"NodePool {pool.name}")
            own = self._node_class(node_class, pool)
            files |= {f"pools/{folder}/{path}": text for path, text in own.files.items()}
            notices += own.notices
        return Rendering(files, notices)

    def _node_class(self, node_class: NodeClass, pool: NodePool | None) -> Rendering:
        ref = node_class.ref
        launch = _launch(pool) if pool else Launch()
        labels = dict(launch.labels)
        if instance_type := self._instance_type(ref):
            region = self.inputs.catalog_for(self.manifests, ref).region
            labels |= type_labels(instance_type, node_class, region)
        profile = profile_for(self.manifests.profiles, labels) if pool else None
        config = apply_profile(node_class.config, profile)
        title = f"{ref.kind} {ref.name}"
        title += f" under PerformanceProfile {profile.name}" if profile else ""
        return render_node_class(
            node_class,
            profile,
            self._hardware(config, title, ref),
            launch,
            workload_partitioning=self.manifests.workload_partitioning,
        )

    def _instance_type(self, ref: NodeClassRef | None) -> InstanceType | None:
        if self.type_name is None:
            return None
        catalog = self.inputs.catalog_for(self.manifests, ref)
        if self.type_name not in catalog.types:
            raise InputError(f"the catalog {catalog.name} has no instance type {self.type_name!r}")
        return catalog.types[self.type_name]

    def _hardware(
        self, config: NodeConfig, title: str, ref: NodeClassRef | None = None
    ) -> Hardware:
        """The machine, once it is known to take the configuration."""
        origin = Origin(object=printable(title))
        if reason := startup_error(config, self.topology):
            raise InputError(f"its kubelet would not start: {reason}", origin)
        if self.topology:
            if lack := _lack(self.topology, config):
                raise InputError(f"it names {lack}, which the topology lacks", origin)
            cpus = frozenset(cpu.id for cpu in self.topology.cpus)
            return Hardware(vendor=self.vendor, cpus=cpus - config.offline_in(self.topology))
        instance_type = self._instance_type(ref)
        if instance_type is None:
            return Hardware(vendor=self.vendor)
        try:
            machine = provision(instance_type, config)
        except Unfit as unfit:
            raise InputError(f"{instance_type.name} cannot take it: {unfit}", origin) from unfit
        return Hardware(
            vendor=self.vendor or vendor_of(instance_type),
            cpus=frozenset(cpu.id for cpu in machine.topology.cpus),
            machine=machine,
            max_pods=max_pods_for(instance_type, config),
        )


def _launch(pool: NodePool) -> Launch:
    """The labels and taints that every node of a pool has."""
    fixed = {
        each.key: each.values[0]
        for each in pool.requirements
        if each.operator is Operator.IN and len(each.values) == 1
    }
    labels = FrozenMap({**fixed, **pool.labels, NODE_POOL: pool.name})
    return Launch(labels=labels, taints=pool.taints + pool.startup_taints)


def _lack(topology: Topology, config: NodeConfig) -> str | None:
    # lscpu leaves out the CPUs that are offline already.
    if cpus := config.required_cpus - config.offlined_cpus - {cpu.id for cpu in topology.cpus}:
        return f"CPUs {format_cpuset(cpus)}"
    named = {pages.numa_node for pages in config.huge_pages if pages.numa_node is not None}
    if nodes := named - {cpu.numa for cpu in topology.cpus}.union(topology.memory_only_nodes):
        return f"NUMA node {min(nodes)}"
    return None


def _checked_name(name: str, title: str) -> str:
    if not _FOLDER_NAME.fullmatch(name):
        origin = Origin(object=printable(title), field="metadata.name")
        raise InputError(f"{name!r} is not a name that an object or a folder can have", origin)
    return name


def _free_folder(name: str, title: str, taken: Mapping[str, object], notices: list[Notice]) -> str:
    if _checked_name(name, title) not in taken:
        return name
    folder = next(each for number in count(2) if (each := f"{name}.{number}") not in taken)
    notices.append(Notice(Level.INFO, f"Its name is taken, so its folder is {folder}.", title))
    return folder


def _write_folder(out: Path, name: str, files: Mapping[str, str]) -> list[Notice]:
    """Writes `files` under `out/name`. No name or link leads it out of `out`."""
    folder = out / name
    try:
        for relative in (_LEDGER, *files):
            if not _inside(folder / relative, out):
                raise InputError(f"leads out of {out}", Origin(printable(str(folder / relative))))
        notices = _remove_stale(folder, files)
    except OSError as error:
        raise InputError(f"cannot write there: {error.strerror}", Origin(str(folder))) from error
    for relative, text in files.items():
        write_file(folder / relative, text)
    ledger = (f"{_digest(text.encode())}  {relative}\n" for relative, text in files.items())
    write_file(folder / _LEDGER, "".join(ledger))
    return notices


def _remove_stale(folder: Path, files: Mapping[str, str]) -> list[Notice]:
    if not (folder / _LEDGER).is_file():
        return []
    notices = []
    for line in (folder / _LEDGER).read_text(encoding="utf-8", errors="replace").splitlines():
        digest, _, relative = line.partition("  ")
        path = folder / relative
        if relative in files or not path.is_file() or not _inside(path, folder):
            continue
        if _digest(path.read_bytes()) != digest:
            message = "It is no longer part of the configuration, but was edited, so it stays."
            notices.append(Notice(Level.WARNING, message, printable(str(path))))
            continue
        path.unlink()
        for parent in path.parents:
            if parent == folder or any(parent.iterdir()):
                break
            parent.rmdir()
    return notices


def _inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
