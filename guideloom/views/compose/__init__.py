"""Views of other views: subsets, concatenations and splits."""

from guideloom.views.compose._join_flaws import join_flaws, shared_by_mixes
from guideloom.views.compose._joined import JoinedView, check_forms, check_tokens, checked_view
from guideloom.views.compose._overlap import _resolved
from guideloom.views.compose._portions import Portion, overlapping_portions, portions_of
from guideloom.views.compose._split import _Shuffled, train_validation_split
from guideloom.views.compose._subset import ConcatDataset, Subset
