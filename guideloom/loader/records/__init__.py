"""The record loader: any records with random access, through a list of operations, into batches."""

from guideloom.loader.records._batch import Batch, BatchMap
from guideloom.loader.records._iterator import DataLoaderIterator
from guideloom.loader.records._loader import DataLoader
from guideloom.loader.records._maps import ApplyTemplate, Compose, Filter, FlatMap, IndexMap, Map, MapFields, RandomMap
from guideloom.loader.records._pack import Pack
