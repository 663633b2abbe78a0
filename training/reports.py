"""The reports of training, evaluation and experiments.

Their keys are public: commands print them with `--json`, and bundles and MLflow store them. Times are
RFC 3339 strings.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

Mode = Literal["sampled", "impressions"]
"""Whether the rows are engagements with sampled negatives, or logged impressions."""

LossCurves = dict[str, list[tuple[int, float, float]]]
"""For each network, the step, the training loss and the validation loss at every check."""

TimeSpan = TypedDict("TimeSpan", {"from": str, "to": str})


class Interval(TypedDict):
    """A mean and its 95% confidence interval. Too small a sample has no bounds; an empty one has no mean."""

    mean: float | None
    low: float | None
    high: float | None


class ActionQuality(TypedDict):
    """How well one head predicts its action on impressions."""

    positives: int
    auc: Interval
    gauc: Interval
    """The AUC within each viewer, weighted by their positives."""
    calibration: Interval
    """The mean prediction over the observed rate."""
    reliability: list[list[float]]
    """Two lists: the mean prediction, and the observed rate, of each decile."""


class SplitSummary(TimeSpan):
    rows: int


class BlendSummary(TypedDict):
    """The trees that are blended into one head."""

    trees: int
    share: float
    """Of the head's logit."""


class TrainingReport(TypedDict):
    """From `lists` to `light_recall`, the figures are the judged models', on the gate split."""

    mode: Mode
    negatives: str
    parts: dict[str, SplitSummary]
    heads: list[str]
    skipped: dict[str, str]
    """Each head or model that was not trained, and why."""
    best: Literal["light", "heavy"]
    lists: int
    ndcg: dict[str, Interval]
    actions: dict[str, ActionQuality]
    head_loss: dict[str, float]
    """Each head's log loss."""
    light_recall: Interval
    """The share of the heavy ranker's top 20 that the light ranker keeps, estimated from samples."""
    validation_loss: dict[str, Interval]
    blend: dict[str, BlendSummary]
    importance: dict[str, dict[str, float]]
    """By feature. For `network`, the relative rise in validation loss when the feature is shuffled; for
    `trees` and `light`, its share of the splits' gain."""
    imported: NotRequired[str]
    """The name of the file that `models import` read."""
    scheduled: NotRequired[bool]
    """True if `training.every_hours` started the run. Only such bundles are ever deleted."""
    started_warm: NotRequired[bool]
    position_bias: NotRequired[list[float] | None]
    """The log of each position bucket's factor on engagement, if explored positions could measure it."""
    seconds: NotRequired[float]


class GateVerdict(TypedDict):
    """The differences are in NDCG@10, paired by list. One is None if the gate decided before it."""

    passed: bool
    incumbent: int | None
    baseline: str | None
    """The best of the trivial baselines, on the gate's rows."""
    over_baseline: Interval | None
    over_formula: Interval | None
    over_incumbent: Interval | None
    lists_needed: int | None
    """If the bundle failed for want of data: about how many lists in all would let the gate decide."""
    reason: str


class Provenance(TypedDict):
    """The settings and the code that a result came from."""

    settings: dict[str, Any]
    code: dict[str, str]


class BundleReport(TrainingReport, Provenance):
    """What `feedloom train` stores in a bundle's manifest."""

    gate: GateVerdict
    curves: LossCurves
    changes: Mapping[str, Any]
    """The settings given with `--set`."""


class ReleaseReport(BundleReport):
    """What `feedloom train` prints."""

    version: int
    promoted: bool
    serving: int | None
    warnings: list[str]


class VersionSummary(TypedDict):
    """A line of `feedloom models list`. The last three are None if the bundle's report lacks them."""

    version: int
    promoted: bool
    created_at: str
    trained_until: str
    best: str
    architecture: str | None
    """The `training.architecture` that it was trained with."""
    changes: Mapping[str, Any] | None
    ndcg: dict[str, Interval] | None
    gate: GateVerdict | None


class ComparisonReport(TimeSpan):
    lists: int
    reference: str
    ndcg: dict[str, Interval]
    difference: dict[str, Interval]
    """Each other ranker's NDCG@10 minus the reference's, paired by list."""
    seeds: dict[str, list[float]]
    """For a ranker that is several bundles, each one's NDCG@10. Its intervals allow for their spread."""


class SweepReport(TypedDict):
    """What `feedloom train` prints with `--sweep` or `--seeds`."""

    versions: dict[str, list[int]]
    """For each variation, a version for each seed."""
    comparison: ComparisonReport
    warnings: list[str]


RankerQuality = dict[str, Interval]
"""`ndcg`, `hit_rate`, and `over_NAME`: the NDCG over that of each reference ranker."""


class SliceReport(TypedDict):
    requests: int
    rankers: dict[str, RankerQuality]


class StageReport(TypedDict):
    candidates: float
    """The mean number for a request."""
    recall: dict[str, Interval]
    """How often each source, `any` source, and the `light` ranker's cut had the wanted post."""
    heavy_top_kept: dict[str, Interval]
    """The share of the heavy ranker's best posts that reach it."""
    faiss_recall: Interval
    top_author_of_page: dict[str, Interval]
    """For each ranker, the share of a page that its most shown author takes."""
    top_10_authors: dict[str, float]
    """For each ranker, the share of all pages that the ten most shown authors take."""


class BacktestReport(SliceReport):
    slices: dict[str, SliceReport]
    stages: StageReport


class ShownReport(TypedDict):
    """How well each ranker orders each viewer's impressions."""

    lists: int
    ndcg: dict[str, Interval]
    over_formula: dict[str, Interval]
    """The difference in NDCG@10, paired by list."""


class ActionEffect(TypedDict):
    """Both figures are in actions a first page."""

    served: float
    difference: Interval
    verdict: Literal["more", "fewer", "the same", "cannot tell"]


class OffPolicyReport(TimeSpan):
    pages: int
    explored: int
    """The explored items that were seen."""
    moved: float
    """The impressions of a page that the change gives to other posts."""
    effective_sample_size: float
    """Of the posts that it shows more or of those that it shows less, whichever is smaller."""
    actions: dict[str, ActionEffect]
    cannot_tell: str | None
    """Why there is no estimate for any action."""
    warnings: list[str]


class EvaluationReport(BacktestReport, TimeSpan):
    version: int | None
    """None for a model that was trained for this evaluation alone."""
    mode: Mode
    shown: ShownReport | None
    """None without impressions."""
    replay_measures: Literal["agreement with the old feed"]
    """What the keys of `BacktestReport` tell: people could engage only with what they were shown."""
    actions: dict[str, ActionQuality]
    seconds: float


class VariantMetric(Interval):
    """The mean per user, and how it compares with the control's."""

    difference: Interval | None
    verdict: Literal["better", "unclear", "worse"] | None


class VariantReport(TypedDict):
    name: str
    share: float | None
    users: int
    metrics: dict[str, VariantMetric]


class SampleRatioCheck(TypedDict):
    """`ok` is False on a sample-ratio mismatch: the variants' users do not fit their declared shares."""

    p_value: float | None
    ok: bool


class ExperimentReport(TypedDict):
    experiment: str
    since: str | None
    until: str
    users: int
    split: SampleRatioCheck
    variants: list[VariantReport]
    """The control comes first."""
    notes: list[str]
