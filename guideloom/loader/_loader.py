from guideloom.loader._batch_loader import BatchLoader as BatchLoader
