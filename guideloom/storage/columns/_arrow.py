"""pyarrow's modules, or the error that says how to install them."""

from guideloom._core import require

pa = require("pyarrow", "select")
pc = require("pyarrow.compute", "select")
pq = require("pyarrow.parquet", "select")

TEXT = pa.large_string()
