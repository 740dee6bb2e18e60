"""The constants that steer consolidation, in one value that a benchmark can sweep.

The cost model, the steering and the forecast have here only those that change a trace's bill or
evictions when they are doubled: see `benchmarks.sweep`. The searches have their limits on effort.

The defaults were tuned on the traces in `benchmarks/`. None of them decides what is safe: any
values give a plan that passes the verifier. Names and meanings may change between releases.
"""

from collections.abc import Iterable

from msgspec import Struct, ValidationError, convert

from joiner.model.errors import InputError

REST_S = 900.0  # for which a node is kept because a few pods were moved onto it


class EvictionTuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The cost model: a saving × the time that it lasts, against a price for each eviction."""

    price_h: float = 2.1  # an eviction costs this many hours of its pod, at --consolidation 0.5
    horizon_h: float = 7.0  # for which a saving is counted, if no pod has been seen to leave,
    busy_horizon_h: float = 3.5  # and if many have, since a better move then soon comes up
    max_mean_pod_factor: float = 1.5  # the most by which a small pod's cost is raised
    move_premium: float = 0.1  # added for each earlier eviction of the same replica


class SearchTuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Effort is counted in simulated evictions, and never timed."""

    base_work: int = 10_000  # the effort of one search,
    work_per_pod: int = 2  # and this much more for each pod of the cluster
    max_failures: int = 6  # small sets that fail in a row, before their nodes are only tried alone
    max_total_failures: int = 100  # in one search
    max_searches: int = 4  # in one decision, if the verifier refuses their plans
    max_simulations: int = 5  # of one proposal, each with more nodes for the pods that were stuck
    max_repairs: int = 3  # further ones, each with other nodes for replicas that were gathered
    small_repair: int = 16  # a larger saving is repaired only if half of its nodes failed
    max_retries: int = 4  # of one proposal, each without the nodes that made it fail
    packing_effort: int = 24  # the packer's, for a proposal's new nodes
    small_set: int = 6  # every subset of this many best-ranked nodes is estimated,
    single_nodes: int = 64  # and each of this many alone
    finalists: int = 6  # sets that are estimated by first fit before the best is simulated
    min_batch: int = 64  # the most nodes in one proposal,
    batches: int = 40  # unless the fleet would then need more proposals than this
    max_shape_ratio: float = 2.0  # free room counts up to this multiple of the mean pod's shape
    stranded_pod_fraction: float = 0.25  # of the mean pod: what stays unused on each node
    fold_max_nodes: int = 8  # folded into one decision's launches
    fold_max_pods: int = 200  # more pending pods than this pack well enough without folding
    fold_tries: int = 2
    min_replace_batch: int = 4  # drifted or expired nodes that may be packed together,
    max_replace_batch: int = 128  # and the most that are
    max_replace_retries: int = 16  # in one pool: smaller batches of the nodes that failed in one


class SteeringTuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which nodes get the soft taint."""

    share: float = 0.33  # of the candidates' price, if the other nodes could absorb less now,
    max_nodes: int = 48  # up to this many
    youth: float = 0.7  # a new node counts as this much emptier, fading over half a day


class ForecastTuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What room for expected pods is worth."""

    new_pod_lifetime: float = 0.5  # of the mean lifetime, since the newest pods tend to go first


class ColonyTuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`--search colony`. Weights are in log-odds."""

    seed: int = 0
    candidates: int = 24  # in one round
    receivers_per_candidate: int = 2  # other nodes that a round considers,
    min_receivers: int = 24  # and at least this many
    spare_slots: int = 2  # a round may add this many more nodes than it has candidates
    stranded_pod_fraction: float = 0.25  # of the mean pod: what stays unused on each node
    iterations_per_candidate: int = 3
    min_iterations: int = 24
    work_per_iteration: int = 2  # an iteration takes as long as this many simulated evictions,
    comparisons_per_work: int = 2000  # and one more for this many comparisons of pod and node
    # An ant's choice of node.
    utilization_weight: float = 3.0
    spare_room_weight: float = 1.0
    overfull_weight: float = 4.0
    mismatch_weight: float = 12.0  # against a node whose labels or taints don't suit the pod
    choices: int = 3  # of an unplaced ant, before a node is added for it
    evaporation: float = 0.1  # of the pheromone, in each accepted iteration
    deposit: float = 0.3
    # The choice of nodes to remove and to add.
    waste_weight: float = 6.0
    stop_chance: float = 0.4  # that a node is the last that an iteration removes
    restore_chance: float = 0.25  # that an iteration puts a removed candidate back instead
    max_added: int = 6  # in one iteration
    min_leftover_premium: float = 1.05  # pods that an added node leaves over are taken to cost
    max_leftover_premium: float = 1.6  # a random multiple of their worth, in this range
    # The score.
    unplaced_penalty: float = 2.0  # as a multiple of the pod's worth
    tolerance: float = 0.02  # of a candidate's price: the mean loss that is still accepted


class Tuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    eviction: EvictionTuning = EvictionTuning()
    search: SearchTuning = SearchTuning()
    steering: SteeringTuning = SteeringTuning()
    forecast: ForecastTuning = ForecastTuning()
    colony: ColonyTuning = ColonyTuning()

    @classmethod
    def parse(cls, settings: Iterable[str]) -> "Tuning":
        """The defaults, but for settings such as `eviction.price_h=2`."""
        parts: dict[str, dict[str, str]] = {}
        for setting in settings:
            path, _, value = setting.partition("=")
            part, _, name = path.partition(".")
            parts.setdefault(part, {})[name] = value
        try:
            return convert(parts, cls, strict=False)
        except ValidationError as error:
            raise InputError(f"--tuning takes PART.NAME=NUMBER: {error}") from None
