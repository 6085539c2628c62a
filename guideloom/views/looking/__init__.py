"""Looking at a view: `describe`, `explain` and `find`.

They know no kind of view. All that they need comes from the hooks of `OpenView`, which `_routes` follows.
`_describe` makes what `_summary` holds and shows, and `_explain` makes what `_explanation` holds and shows.
"""

from guideloom.views.looking._describe import describe_view
from guideloom.views.looking._explain import explain_samples
from guideloom.views.looking._explanation import Explanation, Explanations
from guideloom.views.looking._find import find_in_view
from guideloom.views.looking._summary import ViewSummary
from guideloom.views.looking._until import Until
