from .distances import frechet_distance as frechet_distance
from .distances import kernel_distance as kernel_distance
from .metrics import METRICS as METRICS
from .metrics import Extractor as Extractor
from .metrics import FrechetMetric as FrechetMetric
from .metrics import Metric as Metric
from .metrics import MetricContext as MetricContext
from .reference import Reference as Reference
