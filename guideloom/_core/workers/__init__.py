"""Running tasks on threads or processes, with the results in order. Start reading at `in_parallel` in `_parallel`."""

from guideloom._core.workers._cpus import default_workers, usable_cpus
from guideloom._core.workers._parallel import Workers, in_background, in_parallel, on_worker_thread
from guideloom._core.workers._pickling import let_memoryviews_cross_processes, pickled, reduce_memoryview
from guideloom._core.workers._processes import LastingProcesses
from guideloom._core.workers._seeding import seed_globals, seeded
