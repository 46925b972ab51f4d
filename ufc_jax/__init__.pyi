# The public API. `lazy_loader` reads this file, so it is the only list of exports.

from . import config as config
from . import figures as figures
from . import metrics as metrics
from .data.reading import read_dataset as read_dataset
from .errors import UserError as UserError
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.score import score as score
from .pipeline.configs import load_config as load_config
from .pipeline.exporting import export as export
from .pipeline.loading import load as load
from .pipeline.stages import STAGES as STAGES
from .pipeline.training import train as train
from .settings.common import LOSSES as LOSSES
from .storage.records import read_log as read_log
from .training.hooks.base import TrainingContext as TrainingContext
from .training.hooks.base import TrainingHook as TrainingHook
from .ufc_bert.sampling.samplers import SAMPLERS as SAMPLERS
from .ufc_bert.sampling.samplers import Sampler as Sampler
from .ufc_bert.settings import CONDITIONS as CONDITIONS
from .ufc_bert.settings import NETWORKS as NETWORKS
from .version import __version__ as __version__
from .victr.fusion import Fusion as Fusion
from .victr.parser.parsing import parse_scene as parse_scene
from .victr.stage import load_victr as load_victr
from .vqgan.settings import QUANTISERS as QUANTISERS
from .vqgan.stage import load_vqgan as load_vqgan
