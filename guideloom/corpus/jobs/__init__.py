"""Where a job's work is done, and what one step of it leaves for the next."""

from guideloom.corpus.jobs._notes import Notes
from guideloom.corpus.jobs._runners import Runner, runner_for
