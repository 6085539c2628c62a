"""Records on disk. A storage is a small frozen description, and its readers and writers hold the open files.

Start with `_spec`, the value that a storage holds, and `_storage`, the methods that users call. Other packages reach a
storage's data through `spec_of(storage)`. The folders, from the bottom up: `formats`, `shards` (our own files),
`foreign` (other tools' files), `columns`, `reading`, `writing`, `selecting`, `looking` and `maintain`.
"""

from guideloom.storage._kinds import StreamStorage, storage_for, storage_from
from guideloom.storage._named_records import refuse_outdated
from guideloom.storage._open import open_storage
from guideloom.storage._spec import StorageSpec, no_boundaries
from guideloom.storage._storage import Selection, Storage, spec_of
from guideloom.storage._tokenizer import BUILD_FOLDER, TOKENIZER_FILE, stored_tokenizer
