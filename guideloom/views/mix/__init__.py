"""`MixedDataset`: several views in exact proportions, in a run that can be amended."""

from guideloom.views._mix_descriptions import Mix
from guideloom.views.mix._amendments import position_of
from guideloom.views.mix._exclusions import NumbersIn
from guideloom.views.mix._mixed import MixedDataset
from guideloom.views.mix._open_mix import mix_under, source_ids
from guideloom.views.mix._weights import Stages
