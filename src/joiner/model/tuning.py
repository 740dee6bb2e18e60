"""Every constant that steers consolidation, in one value that a benchmark can sweep.

The defaults were tuned on the traces in `benchmarks/`. None of them decides what is safe: any
values give a plan that passes the verifier. Names and meanings may change between releases.
"""

from collections.abc import Iterable

from msgspec import Struct, ValidationError, convert

from joiner.model.errors import InputError


class EvictionTuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The cost model: a saving × the time that it lasts, against a price for each eviction."""

    price_h: float = 2.1  # an eviction costs this many hours of its pod, at --consolidation 0.5
    horizon_h: float = 7.0  # for which a saving is counted, if no pod has been seen to leave,
    busy_horizon_h: float = 3.5  # and if many have, since a better move then soon comes up
    mean_pod_weight: float = 0.25  # of the mean pod's cost, in a geometric mean with a pod's own
    max_mean_pod_factor: float = 1.5  # the most by which that multiplies a small pod's cost
    move_premium: float = 0.1  # added for each earlier eviction of the same replica
    overlap_s: float = 120.0  # for which a replacement and the old node are both billed
    same_wave_s: float = 120.0  # a pod event this soon after a moved pod's start is part of it
    rest_s: float = 900.0  # for which a node is kept because a few pods were moved onto it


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
    youth: float = 0.7  # a new node counts as this much emptier, fading over half a day,
    loyalty: float = 0.1  # and so does one that has the taint already


class ForecastTuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which pods are expected, and what room for them is worth."""

    # How long arrivals, departures and rises of demand are remembered. A day covers a daily cycle.
    memory_s: float = 24 * 3600.0
    # Three trends. The short one is used only while the history is shorter than `young_s`.
    short_memory_s: float = 300.0
    medium_memory_s: float = 1800.0
    long_memory_s: float = 3 * 3600.0
    young_s: float = 3600.0
    short_scored_after_s: float = 90.0  # when its forecasts are compared with the outcome
    scored_after_s: float = 1200.0  # the same for the other two
    scored_every_s: float = 30.0
    score_memory_s: float = 6 * 3600.0
    start_s: float = 15.0  # pods that arrive this soon are the initial load, and no trend
    horizon_s: float = 2.5 * 3600.0  # the furthest that a trend is extended
    reach: float = 1.0  # nothing is expected to last longer than this multiple of the history,
    reach_growth_s: float = 1800.0  # which grows by 1 for each such span of history
    valid_s: float = 600.0  # a decision that used a forecast is repeated after this
    # Which workloads the expected pods belong to.
    max_owners: int = 40
    # How long new pods will run.
    new_pod_lifetime: float = 0.5  # of the mean lifetime, since the newest pods tend to go first
    max_lifetime_s: float = 1.5 * 86_400.0
    # How far demand may rise: as it has over spans of this length.
    rise_span_s: float = 3600.0
    # The value of spare room.
    stranded_pod_fraction: float = 0.5  # of an expected pod: what stays unused on each node
    trend_lifetime: float = 0.45  # a trend claims room for this share of a new pod's lifetime
    rebuy_premium: float = 0.15  # room that is bought again costs this much over the best offer,
    rebuy_min_pods: int = 8  # and is bought for at least this many pods
    max_merged_launches: int = 4  # that one larger launch may replace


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
