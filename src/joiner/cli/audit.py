"""`joiner audit`: a node against its configuration and its pods, or a fleet of them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeAlias

from cyclopts import Parameter

from joiner.audit import Intent, NodeFiles, Severity, inspect, intent_of
from joiner.audit.capture import API_FILE, captures_in, is_capture
from joiner.audit.capture import capture as write_capture
from joiner.audit.fleet import Fleet, Member, Summary, compare
from joiner.audit.host.cgroups import Cgroups
from joiner.audit.host.kubelet import HostKubelet
from joiner.audit.intent import NoSuchNodeError
from joiner.cli.output import Format, announce, console, emit
from joiner.library.cluster import Cluster
from joiner.library.inputs import KubernetesVersion, checked_version
from joiner.library.results import write_file
from joiner.manifests.document import Document
from joiner.manifests.loading import condensed
from joiner.manifests.reading import read_documents
from joiner.model.errors import InputError, Level, Notice, Origin
from joiner.model.versions import Version, version_notice
from joiner.model.wording import some
from joiner.report import fleet_audit
from joiner.report.audit import as_data, as_table

_THIS_MACHINE = (Path("/"),)

Filenames: TypeAlias = Annotated[
    list[str] | None,
    Parameter(name=["--filename", "-f"], allow_leading_hyphen=True, json_list=False, negative=()),
]


def audit(
    *,
    root: Annotated[
        tuple[Path, ...],
        Parameter(consume_multiple=True, json_list=False, negative=(), show_default=lambda _: "/"),
    ] = _THIS_MACHINE,
    filenames: Filenames = None,
    live: Annotated[bool, Parameter(negative=())] = False,
    all_nodes: Annotated[bool, Parameter(negative=())] = False,
    cluster: Cluster | None = None,
    node: str | None = None,
    workload_partitioning: Annotated[bool, Parameter(negative=())] = False,
    kubernetes_version: KubernetesVersion = None,
    capture: Path | None = None,
    html: Path | None = None,
    output: Format = "table",
) -> int:
    """Check that a node's isolation is what its configuration and its pods call for.

    It only reads. The exit status is 1 if a node differs from its configuration. For many nodes,
    it groups equal findings and names the nodes that differ from their pool.

    Parameters
    ----------
    root
        Where the node's files are: a mount of them, or a copy. For a fleet, several
        of them, or a folder of captures.
    filenames
        The node's pods and Node and, in place of its own kubelet configuration, a
        KubeletConfiguration, node class or PerformanceProfile. Repeatable.
    live
        Read those from the cluster.
    all_nodes
        With --live, show what every node's agent found. The default on a machine that is no node.
    node
        The node's name, if its pods and its host name don't tell.
    workload_partitioning
        Expect OpenShift's management pods on the reserved CPUs.
    capture
        Also copy what the audit reads to this folder, without secrets, for --root.
    html
        Also write the result to this file, as one self-contained page.
    """
    if cluster and not live:
        raise InputError("--kubeconfig and --context choose the cluster for --live; add it")
    notices: list[Notice] = []
    given = list(read_documents(filenames or (), notices))
    version = checked_version(kubernetes_version)
    connection = (cluster or Cluster()) if live else None
    auditor = _Auditor(given, connection, workload_partitioning, version, notices)
    if not root:
        raise InputError("--root needs a folder")
    has_input = root != _THIS_MACHINE or node or given or version or workload_partitioning
    only_live = live and not (has_input or capture)
    if all_nodes:
        if not only_live:
            raise InputError(
                "--all-nodes shows what the agents found: give it --live, and no input"
            )
        return _show_fleet(auditor.from_agents(), html, output, notices)
    folders = [node_files(each) for each in root]
    inside = [captures_in(each) for each in folders]
    if len(folders) > 1 or inside[0]:
        if node or capture:
            raise InputError("--node and --capture are for one node, but --root names many")
        roots = [r for f, found in zip(folders, inside, strict=True) for r in found or [f.root]]
        return _show_fleet(auditor.from_files(roots), html, output, notices)
    [files] = folders
    try:
        intent = auditor.intent(files, node)
    except NoSuchNodeError:
        if not only_live:
            raise
        notices.append(
            Notice(Level.INFO, "this machine is no node, so the agents' findings follow.")
        )
        return _show_fleet(auditor.from_agents(), html, output, notices)
    if capture:
        notices += write_capture(files, intent, capture)
        notices.append(Notice(Level.INFO, f"captured; audit it with --root {capture}"))
    result = inspect(files, intent)
    if html:
        from joiner.report.html.audit import audit_page  # Jinja is slow to import

        write_file(html, audit_page(result))
    emit(output, lambda: as_data(result), lambda: as_table(result, console().width))
    announce(condensed(notices))
    return 1 if result.count(Severity.ERROR) else 0


def _show_fleet(fleet: Fleet, html: Path | None, output: Format, notices: list[Notice]) -> int:
    if html:
        from joiner.report.html.audit import fleet_page

        write_file(html, fleet_page(fleet))
    emit(output, lambda: fleet_audit.as_data(fleet), lambda: fleet_audit.as_table(fleet))
    announce(condensed(notices))
    return 1 if fleet.nodes_with(Severity.ERROR) else 0


@dataclass(frozen=True)
class _Auditor:
    given: list[Document]
    cluster: Cluster | None  # with --live
    workload_partitioning: bool
    version: Version | None
    notices: list[Notice]

    def intent(self, files: NodeFiles, name: str | None, others: Sequence[Document] = ()) -> Intent:
        """`others` are the fleet's other Nodes: a profile that selects them is not for this one."""
        captured, configures = _captured(files), _configures(self.given)
        if self.cluster:
            name = name or own_name(files)
            documents = [*others, *_from_cluster(self.cluster, name, not configures), *self.given]
        else:
            documents = _behind([*others, *captured], self.given)
        intent = intent_of(
            documents,
            self.notices,
            name=name,
            running_uids=Cgroups(files).pods,
            lone_applies=configures,
            workload_partitioning=self.workload_partitioning,
            kubernetes_version=self.version,
        )
        self.notices.extend(filter(None, [version_notice((), intent.version)]))
        return intent

    def from_files(self, roots: Sequence[Path]) -> Fleet:
        folders = [node_files(each) for each in dict.fromkeys(roots)]
        nodes = [next((d for d in _captured(f) if d.kind == "Node"), None) for f in folders]
        peers = {each.name: each for each in nodes if each} if _configures(self.given) else {}
        members: dict[str, Member] = {}
        not_audited = {}
        for files, node in zip(folders, nodes, strict=True):
            own = node.name if node else None
            intent = self.intent(files, own, [d for n, d in peers.items() if own and n != own])
            result = inspect(files, intent)
            name = result.node or str(files.root)
            name += f" ({files.root})" if name in members else ""
            if result.topology or result.cgroup_driver or result.settings:
                labels = intent.node.labels if intent.node else {}
                members[name] = Member(name, labels, Summary.of(result.findings, result.settings))
            else:
                not_audited[str(files.root)] = "it has none of a node's files"
        if not members:
            raise InputError("--root: none of these folders has a node's files")
        return compare(members.values(), not_audited)

    def from_agents(self) -> Fleet:
        import asyncio

        from joiner.audit.cluster import fetch_fleet

        async def fetched() -> Fleet:
            async with (self.cluster or Cluster()).connect() as client:
                return await fetch_fleet(client, time.time())

        fleet = asyncio.run(fetched())
        if not fleet.members:
            why = some(fleet.not_audited.values()) or "the cluster has no nodes"
            raise InputError(
                f"no node has findings to show: {why}. Install the agent, or audit one node's "
                "files with --root and --node"
            )
        return fleet


def _captured(files: NodeFiles) -> list[Document]:
    has_objects = is_capture(files) and files.exists(API_FILE)
    return list(read_documents([files.locate(API_FILE)])) if has_objects else []


def node_files(root: Path) -> NodeFiles:
    try:
        next(root.iterdir(), None)
    except OSError as error:
        raise InputError(f"--root: {error.strerror}", Origin(str(root))) from error
    return NodeFiles(root)


def _behind(captured: list[Document], given: list[Document]) -> list[Document]:
    """A capture's own objects stand in for each kind that is not given."""
    kinds = {each.kind for each in given}
    return [*(each for each in captured if each.kind not in kinds), *given]


def _configures(documents: list[Document]) -> bool:
    suffixes = ("KubeletConfiguration", "KubeletConfig", "NodeClass", "PerformanceProfile")
    return any(each.kind.endswith(suffixes) for each in documents)


def own_name(files: NodeFiles) -> str:
    name = HostKubelet(files).flag("hostname-override") or files.get("/proc/sys/kernel/hostname")
    if not name:
        raise InputError("the node's files don't give its name; pass --node")
    return name.lower()


def _from_cluster(cluster: Cluster, node: str, configuration: bool) -> list[Document]:
    import asyncio  # an audit of files doesn't pay for an HTTP library

    from joiner.audit.cluster import fetch_node

    async def fetched() -> list[Document]:
        async with cluster.connect() as client:
            return await fetch_node(client, node, configuration=configuration)

    return asyncio.run(fetched())
