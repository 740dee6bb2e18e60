"""Groups documents by kind, drops duplicates, and reports the kinds that joiner skips."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from operator import itemgetter
from unicodedata import normalize

from joiner.manifests import fields
from joiner.manifests.document import NAMESPACED, Document
from joiner.manifests.operators import changes_workloads, makes_pods
from joiner.manifests.workloads import controllers
from joiner.model.errors import Level, Notice
from joiner.model.wording import counted, printable, some

_KINDS_BY_GROUP = {
    "": "Pod PodTemplate ReplicationController Node Namespace LimitRange "
    "PersistentVolume PersistentVolumeClaim",
    "apps": "Deployment ReplicaSet StatefulSet DaemonSet",
    "batch": "Job CronJob",
    "autoscaling": "HorizontalPodAutoscaler",
    "argoproj.io": "Rollout",
    "keda.sh": "ScaledObject",
    "policy": "PodDisruptionBudget",
    "scheduling.k8s.io": "PriorityClass",
    "scheduling.volcano.sh": "PodGroup",
    "node.k8s.io": "RuntimeClass",
    "storage.k8s.io": "StorageClass CSINode",
    "resource.k8s.io": "DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice",
    "kubelet.config.k8s.io": "KubeletConfiguration",
    "autoscaling.x-k8s.io": "CapacityBuffer",
    "karpenter.sh": "NodePool NodeClaim NodeOverlay",
    "karpenter.k8s.aws": "EC2NodeClass",
    "eks.amazonaws.com": "NodeClass",
    "karpenter.exoscale.com": "ExoscaleNodeClass",
    "performance.openshift.io": "PerformanceProfile",
    "machineconfiguration.openshift.io": "KubeletConfig MachineConfigPool",
    "config.openshift.io": "Infrastructure",
}
GROUPS = {kind: group for group, kinds in _KINDS_BY_GROUP.items() for kind in kinds.split()}
_KNOWN = {*GROUPS.items(), ("PodGroup", "scheduling.x-k8s.io")}
_BY_LOWER_CASE = {kind.lower(): kind for kind in GROUPS}
_UNNAMED_KINDS = ("KubeletConfiguration", "Infrastructure")
_OLD_KARPENTER = {"Provisioner": "NodePool", "AWSNodeTemplate": "EC2NodeClass"}


class Inventory:
    def __init__(self, documents: Iterable[Document], notices: list[Notice]) -> None:
        self.changed: list[str] = []  # objects that were given twice, differently
        self.earlier: dict[Document, Document] = {}  # by the copy that counts: the first
        self.pod_creators: list[Document] = []  # skipped, although they make pods
        self.kustomizations: list[str] = []  # the files of those that would change workloads
        self._notices = notices
        self._laid_over: list[str] = []  # a cluster's objects that a manifest replaces
        self._pods: list[tuple[int, Document]] = []
        self._objects: dict[str, dict[object, tuple[int, Document]]] = defaultdict(dict)
        self._skipped: Counter[str] = Counter()
        for position, document in enumerate(documents):
            if (document.kind, document.group) not in _KNOWN and not self._has_wrong_group(
                document
            ):
                self._skip(document)
            elif document.kind == "Pod":
                self._pods.append((position, document))
            else:
                self._add(position, document)

    def __getitem__(self, kind: str) -> list[Document]:
        return [document for _, document in self._objects[kind].values()]

    def with_positions(self, *kinds: str) -> list[tuple[int, Document]]:
        """The objects of these kinds in input order, each with its position."""
        found = (each for kind in kinds for each in self._objects[kind].values())
        return sorted(found, key=itemgetter(0))

    def contains_text(self, text: str, namespaces: set[str]) -> bool:
        """Whether a pod or another object in one of these namespaces holds this text."""
        pattern = re.compile(re.escape(text.encode()))
        return any(
            pattern.search(memoryview(document.raw)) and document.namespace in namespaces
            for _, document in self._pods + self.with_positions(*NAMESPACED)
        )

    def take_pods(self) -> list[tuple[int, Document]]:
        """Returns the pods and forgets them. The caller deduplicates them as it decodes them, which
        saves a second pass over a large dump."""
        pods, self._pods = self._pods, []
        return pods

    def summary(self) -> Iterator[Notice]:
        if self.changed:
            message = f"given more than once, differently; the last counts: {some(self.changed)}."
            yield Notice(Level.WARNING, message)
        if self._laid_over:
            message = f"the manifests replace the cluster's {some(self._laid_over)}."
            yield Notice(Level.INFO, message)
        if self._skipped:
            kinds = ", ".join(f"{n:,} {kind}" for kind, n in self._skipped.most_common())
            total = counted(self._skipped.total(), "object")
            yield Notice(Level.INFO, printable(f"skipped {total} of other kinds: {kinds}."))

    def _add(self, position: int, document: Document) -> None:
        if document.kind in _UNNAMED_KINDS:
            key: object = bytes(document.raw)
        else:
            name = fields.check_name(document.name, document, "metadata.name")
            namespace = document.namespace if document.kind in NAMESPACED else ""
            key = position if document.is_generated else (namespace, name)
        known = self._objects[document.kind]
        if key in known:
            previous = known[key][1]
            self.earlier[document] = self.earlier.get(previous, previous)
            if previous.has_uid and not document.has_uid:
                self._laid_over.append(document.title)
            elif previous.decode(object) != document.decode(object):
                self.changed.append(document.title)
        known[key] = position, document

    def _has_wrong_group(self, document: Document) -> bool:
        """Warns of a known kind under the wrong built-in group, which is then read all the same. A
        group with a dot may be another project's, with a kind of the same name."""
        group = GROUPS.get(document.kind)
        if group is None or "." in document.group:
            return False
        problem = f"a {document.kind} is in {group or 'the core group'}"
        message = f"{problem}, so the API server refuses {document.api_version!r}."
        self._notices.append(document.at("apiVersion").warning(message))
        return True

    def _skip(self, document: Document) -> None:
        kind, group = document.kind, document.group
        self._skipped[kind] += 1
        if kind in _OLD_KARPENTER and group.startswith("karpenter."):
            message = f"{document.api_version} is an API that Karpenter has removed; it is skipped."
            fix = f"convert it to a v1 {_OLD_KARPENTER[kind]}."
            self._notices.append(document.at("apiVersion").warning(message, fix))
        elif meant := _misspelt(kind, group):
            message, fix = "it is unknown, so the object is skipped.", f"did you mean {meant}?"
            self._notices.append(document.at("kind").warning(message, fix))
            if meant.partition(" ")[0] in ("Pod", *controllers.KINDS):
                self.pod_creators.append(document)
        elif changes_workloads(document):
            self.kustomizations.append(document.file or document.title)
        elif makes_pods(document):
            self.pod_creators.append(document)


@cache
def _misspelt(kind: str, group: str) -> str | None:
    """The kind, or the kind and group, that was probably meant."""
    if kind in GROUPS:
        is_close = get_close_matches(group, [GROUPS[kind]], 1, 0.85)
        return f"{kind} of {GROUPS[kind]}" if is_close else None
    if group not in _KINDS_BY_GROUP:
        return None
    close = get_close_matches(normalize("NFKC", kind).lower(), _BY_LOWER_CASE, 1, 0.85)
    return _BY_LOWER_CASE[close[0]] if close else None
