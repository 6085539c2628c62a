"""Writing small datasets to a server, and reading them back."""

from support import TOKENS

from guideloom import DocumentDataset, StreamNumpyFormat, StreamStorage


def storage_at(site):
    return StreamStorage(site.url, StreamNumpyFormat(TOKENS), storage_options=site.options)


def write(storage, shard, tokens, **options):
    with storage.sync_writer(**options) as writer:
        writer.append(shard, {"tokens": tokens})


def records(storage):
    return [record["tokens"].tolist() for record in DocumentDataset(storage)]


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
