# A made-up Karpenter cluster for docs/getting-started.md: five large spot nodes, left from a peak.
# It has the form of `kubectl get -o yaml`, cut down to the fields that matter here.
apiVersion: v1
kind: List
items:
- apiVersion: karpenter.sh/v1
  kind: NodePool
  metadata: {name: default}
  spec:
    disruption:
      consolidationPolicy: WhenEmptyOrUnderutilized
      consolidateAfter: 0s
      budgets: [{nodes: "2"}]
    template:
      spec:
        expireAfter: Never
        nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
        requirements:
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
        - {key: karpenter.k8s.aws/instance-generation, operator: Gt, values: ["5"]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
- apiVersion: karpenter.k8s.aws/v1
  kind: EC2NodeClass
  metadata: {name: default}
  spec:
    role: shop-nodes
    amiSelectorTerms: [{alias: al2023@latest}]
    subnetSelectorTerms: [{tags: {karpenter.sh/discovery: shop}}]
    securityGroupSelectorTerms: [{tags: {karpenter.sh/discovery: shop}}]
    userData: |
      apiVersion: node.eks.aws/v1alpha1
      kind: NodeConfig
      spec: {kubelet: {config: {podPidsLimit: 4096}}}
- apiVersion: v1
  kind: Namespace
  metadata: {name: shop}
- apiVersion: apps/v1
  kind: DaemonSet
  metadata: {name: aws-node, namespace: kube-system}
  spec:
    selector: {matchLabels: {k8s-app: aws-node}}
    template:
      metadata: {labels: {k8s-app: aws-node}}
      spec:
        tolerations: [{operator: Exists}]
        containers: [{name: aws-node, image: aws-node, resources: {requests: {cpu: 50m}}}]
- apiVersion: apps/v1
  kind: DaemonSet
  metadata: {name: kube-proxy, namespace: kube-system}
  spec:
    selector: {matchLabels: {k8s-app: kube-proxy}}
    template:
      metadata: {labels: {k8s-app: kube-proxy}}
      spec:
        tolerations: [{operator: Exists}]
        containers: [{name: kube-proxy, image: kube-proxy, resources: {requests: {cpu: 100m}}}]

# Nodes, each with its NodeClaim.
- apiVersion: v1
  kind: Node
  metadata:
    name: node-1
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels:
      karpenter.sh/nodepool: default
      karpenter.sh/capacity-type: spot
      karpenter.sh/initialized: "true"
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: node-1
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.2xlarge
      topology.kubernetes.io/zone: eu-west-1a
  spec: {providerID: "aws:///eu-west-1a/i-04da4f9fc3c6da5d7"}
  status:
    capacity: {cpu: "8", memory: 30310Mi, ephemeral-storage: 20Gi, pods: "58"}
    allocatable: {cpu: 7910m, memory: 29317Mi, ephemeral-storage: 17Gi, pods: "58"}
    conditions: [{type: Ready, status: "True"}]
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    name: default-f6qtg
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {karpenter.sh/nodepool: default}
  spec:
    expireAfter: Never
    nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
    requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [m6i.2xlarge]}]
  status: {nodeName: node-1, providerID: "aws:///eu-west-1a/i-04da4f9fc3c6da5d7"}
- apiVersion: v1
  kind: Node
  metadata:
    name: node-2
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels:
      karpenter.sh/nodepool: default
      karpenter.sh/capacity-type: spot
      karpenter.sh/initialized: "true"
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: node-2
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.2xlarge
      topology.kubernetes.io/zone: eu-west-1b
  spec: {providerID: "aws:///eu-west-1b/i-0110722311710cf53"}
  status:
    capacity: {cpu: "8", memory: 30310Mi, ephemeral-storage: 20Gi, pods: "58"}
    allocatable: {cpu: 7910m, memory: 29317Mi, ephemeral-storage: 17Gi, pods: "58"}
    conditions: [{type: Ready, status: "True"}]
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    name: default-bqwm8
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {karpenter.sh/nodepool: default}
  spec:
    expireAfter: Never
    nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
    requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [m6i.2xlarge]}]
  status: {nodeName: node-2, providerID: "aws:///eu-west-1b/i-0110722311710cf53"}
- apiVersion: v1
  kind: Node
  metadata:
    name: node-3
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels:
      karpenter.sh/nodepool: default
      karpenter.sh/capacity-type: spot
      karpenter.sh/initialized: "true"
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: node-3
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.2xlarge
      topology.kubernetes.io/zone: eu-west-1c
  spec: {providerID: "aws:///eu-west-1c/i-0c3e1b258fd724452"}
  status:
    capacity: {cpu: "8", memory: 30310Mi, ephemeral-storage: 20Gi, pods: "58"}
    allocatable: {cpu: 7910m, memory: 29317Mi, ephemeral-storage: 17Gi, pods: "58"}
    conditions: [{type: Ready, status: "True"}]
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    name: default-ckvwp
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {karpenter.sh/nodepool: default}
  spec:
    expireAfter: Never
    nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
    requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [m6i.2xlarge]}]
  status: {nodeName: node-3, providerID: "aws:///eu-west-1c/i-0c3e1b258fd724452"}
- apiVersion: v1
  kind: Node
  metadata:
    name: node-4
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels:
      karpenter.sh/nodepool: default
      karpenter.sh/capacity-type: spot
      karpenter.sh/initialized: "true"
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: node-4
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.2xlarge
      topology.kubernetes.io/zone: eu-west-1a
  spec: {providerID: "aws:///eu-west-1a/i-0c79d679346d4ac7a"}
  status:
    capacity: {cpu: "8", memory: 30310Mi, ephemeral-storage: 20Gi, pods: "58"}
    allocatable: {cpu: 7910m, memory: 29317Mi, ephemeral-storage: 17Gi, pods: "58"}
    conditions: [{type: Ready, status: "True"}]
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    name: default-h9flj
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {karpenter.sh/nodepool: default}
  spec:
    expireAfter: Never
    nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
    requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [m6i.2xlarge]}]
  status: {nodeName: node-4, providerID: "aws:///eu-west-1a/i-0c79d679346d4ac7a"}
- apiVersion: v1
  kind: Node
  metadata:
    name: node-5
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels:
      karpenter.sh/nodepool: default
      karpenter.sh/capacity-type: spot
      karpenter.sh/initialized: "true"
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: node-5
      kubernetes.io/os: linux
      node.kubernetes.io/instance-type: m6i.2xlarge
      topology.kubernetes.io/zone: eu-west-1b
  spec: {providerID: "aws:///eu-west-1b/i-0ed6f0b09f165c8ce"}
  status:
    capacity: {cpu: "8", memory: 30310Mi, ephemeral-storage: 20Gi, pods: "58"}
    allocatable: {cpu: 7910m, memory: 29317Mi, ephemeral-storage: 17Gi, pods: "58"}
    conditions: [{type: Ready, status: "True"}]
- apiVersion: karpenter.sh/v1
  kind: NodeClaim
  metadata:
    name: default-b928l
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {karpenter.sh/nodepool: default}
  spec:
    expireAfter: Never
    nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
    requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [m6i.2xlarge]}]
  status: {nodeName: node-5, providerID: "aws:///eu-west-1b/i-0ed6f0b09f165c8ce"}

# Four web servers.
- apiVersion: v1
  kind: Pod
  metadata:
    name: web-8ljhmm26pd-qvkhk
    namespace: shop
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {app: web, pod-template-hash: 8ljhmm26pd}
    ownerReferences:
    - {apiVersion: apps/v1, kind: ReplicaSet, name: web-8ljhmm26pd, controller: true, uid: abf4a07c-5660-4224-9b19-1bf4d8441b56}
  spec:
    nodeName: node-1
    containers: [{name: main, image: example.invalid/shop:1, resources: {requests: {cpu: 500m, memory: 1Gi}}}]
  status: {phase: Running, startTime: "2025-06-02T09:00:00Z", conditions: [{type: Ready, status: "True"}]}
- apiVersion: v1
  kind: Pod
  metadata:
    name: web-8ljhmm26pd-tld9w
    namespace: shop
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {app: web, pod-template-hash: 8ljhmm26pd}
    ownerReferences:
    - {apiVersion: apps/v1, kind: ReplicaSet, name: web-8ljhmm26pd, controller: true, uid: abf4a07c-5660-4224-9b19-1bf4d8441b56}
  spec:
    nodeName: node-2
    containers: [{name: main, image: example.invalid/shop:1, resources: {requests: {cpu: 500m, memory: 1Gi}}}]
  status: {phase: Running, startTime: "2025-06-02T09:00:00Z", conditions: [{type: Ready, status: "True"}]}
- apiVersion: v1
  kind: Pod
  metadata:
    name: web-8ljhmm26pd-9mbmx
    namespace: shop
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {app: web, pod-template-hash: 8ljhmm26pd}
    ownerReferences:
    - {apiVersion: apps/v1, kind: ReplicaSet, name: web-8ljhmm26pd, controller: true, uid: abf4a07c-5660-4224-9b19-1bf4d8441b56}
  spec:
    nodeName: node-3
    containers: [{name: main, image: example.invalid/shop:1, resources: {requests: {cpu: 500m, memory: 1Gi}}}]
  status: {phase: Running, startTime: "2025-06-02T09:00:00Z", conditions: [{type: Ready, status: "True"}]}
- apiVersion: v1
  kind: Pod
  metadata:
    name: web-8ljhmm26pd-5m7vj
    namespace: shop
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {app: web, pod-template-hash: 8ljhmm26pd}
    ownerReferences:
    - {apiVersion: apps/v1, kind: ReplicaSet, name: web-8ljhmm26pd, controller: true, uid: abf4a07c-5660-4224-9b19-1bf4d8441b56}
  spec:
    nodeName: node-4
    containers: [{name: main, image: example.invalid/shop:1, resources: {requests: {cpu: 500m, memory: 1Gi}}}]
  status: {phase: Running, startTime: "2025-06-02T09:00:00Z", conditions: [{type: Ready, status: "True"}]}

# Three API servers.
- apiVersion: v1
  kind: Pod
  metadata:
    name: api-rrzmrshkml-cs2lv
    namespace: shop
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {app: api, pod-template-hash: rrzmrshkml}
    ownerReferences:
    - {apiVersion: apps/v1, kind: ReplicaSet, name: api-rrzmrshkml, controller: true, uid: 14c15c91-0b11-4d28-8c21-ce88d0060cc5}
  spec:
    nodeName: node-1
    containers: [{name: main, image: example.invalid/shop:1, resources: {requests: {cpu: "2", memory: 4Gi}}}]
  status: {phase: Running, startTime: "2025-06-02T09:00:00Z", conditions: [{type: Ready, status: "True"}]}
- apiVersion: v1
  kind: Pod
  metadata:
    name: api-rrzmrshkml-w2t5n
    namespace: shop
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {app: api, pod-template-hash: rrzmrshkml}
    ownerReferences:
    - {apiVersion: apps/v1, kind: ReplicaSet, name: api-rrzmrshkml, controller: true, uid: 14c15c91-0b11-4d28-8c21-ce88d0060cc5}
  spec:
    nodeName: node-2
    containers: [{name: main, image: example.invalid/shop:1, resources: {requests: {cpu: "2", memory: 4Gi}}}]
  status: {phase: Running, startTime: "2025-06-02T09:00:00Z", conditions: [{type: Ready, status: "True"}]}
- apiVersion: v1
  kind: Pod
  metadata:
    name: api-rrzmrshkml-g4jdr
    namespace: shop
    creationTimestamp: "2025-06-02T09:00:00Z"
    labels: {app: api, pod-template-hash: rrzmrshkml}
    ownerReferences:
    - {apiVersion: apps/v1, kind: ReplicaSet, name: api-rrzmrshkml, controller: true, uid: 14c15c91-0b11-4d28-8c21-ce88d0060cc5}
  spec:
    nodeName: node-3
    containers: [{name: main, image: example.invalid/shop:1, resources: {requests: {cpu: "2", memory: 4Gi}}}]
  status: {phase: Running, startTime: "2025-06-02T09:00:00Z", conditions: [{type: Ready, status: "True"}]}

# A Job that must not be interrupted. It has no times: all since then would count as its work.
- apiVersion: v1
  kind: Pod
  metadata:
    name: backup-j22sl
    namespace: shop
    uid: 5b1f0c52-7d0e-4a39-9d55-0c8e6f2a41b7
    labels: {app: backup}
    annotations: {karpenter.sh/do-not-disrupt: "true"}
    ownerReferences:
    - {apiVersion: batch/v1, kind: Job, name: backup, controller: true, uid: bf37a2be-6f98-4ca3-9b17-b9662f0733c8}
  spec:
    nodeName: node-5
    containers: [{name: main, image: example.invalid/shop:1, resources: {requests: {cpu: "3", memory: 8Gi}}}]
  status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
