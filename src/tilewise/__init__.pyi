from .adapters.tfds import from_tfds as from_tfds
from .engine.plans import plan as plan
from .jobs.batches.batch import Batch as Batch
from .jobs.downsample.api import downsample as downsample
from .jobs.objects.detect import detect as detect
from .jobs.objects.label import label as label
from .jobs.objects.measures import objects as objects
from .jobs.predict.api import predict as predict
from .jobs.predict.stitcher import Stitcher as Stitcher
from .jobs.pyramid.api import pyramid as pyramid
from .jobs.rebatch import rebatch as rebatch
from .jobs.save import save as save
from .jobs.split.api import split as split
from .jobs.stats.api import stats as stats
from .jobs.table.api import Table as Table
from .jobs.table.schema import Field as Field
from .jobs.transform.api import transform as transform
from .jobs.tune.api import tune as tune
from .jobs.tune.tuning import Tuning as Tuning
from .jobs.windows.api import Windows as Windows
from .jobs.windows.api import windows as windows
from .storage.opening import open as open
from .views.mosaic import mosaic as mosaic
from .views.resample import resample as resample
from .views.shapes.rasterize import rasterize as rasterize
from .views.stack import stack as stack

__version__: str
