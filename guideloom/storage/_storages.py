# ruff: noqa
from guideloom.storage._kinds import DocumentStorage, StreamStorage, StreamWithMetaStorage
from guideloom.storage._storage import Storage
