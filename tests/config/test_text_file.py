import gzip
import random
from itertools import islice

import pytest
from support import ROOT
from torch.utils.data import DataLoader

from guideloom import DataConfig, build_dataloader
from guideloom.config import CharTokenizer, TextFileTokenDataset
from guideloom.errors import CheckpointError, RecordError


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="a.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return saved


def ids_of(path, tokenizer=None, block_size=1000):
    samples = list(TextFileTokenDataset(path, block_size, tokenizer))
    return [n for sample in samples for n in sample["input_ids"].tolist()] + samples[-1]["labels"][-1:].tolist()


def test_blocks_leave_no_transition_out(saved):
    config = DataConfig(text_path=saved("abcdé"), block_size=3, micro_batch_size=2)
    (batch,) = build_dataloader(config)
    assert batch["input_ids"].tolist() == [[97, 98, 99], [100, 195, 0]]
    assert batch["labels"].tolist() == [[98, 99, 100], [195, 169, -100]]
    assert batch["attention_mask"].tolist() == [[True, True, True], [True, True, False]]
    assert [len(list(TextFileTokenDataset(saved("x" * size), 3))) for size in range(6)] == [0, 0, 1, 1, 1, 2]


def test_a_small_byte_vocabulary_wraps_and_warns():
    assert CharTokenizer().encode("aé") == [97, 195, 169]
    with pytest.warns(UserWarning, match="vocab_size=100"):
        assert CharTokenizer(vocab_size=100).encode("aé") == [97, 95, 69]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_people_save_them(saved, encoding):
    text = "Fil 🧵 à\n" * 20_000
    data = text.replace("\n", "\r\n").encode(encoding)
    assert ids_of(saved(data)) == ids_of(saved(gzip.compress(data), "a.txt.gz")) == list(text.encode())


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"line\n" * 30_000 + b"caf\xe9", "a.txt", "line 30,001: byte 0xe9"),
        ("“words”".encode("utf-16-le"), "a.txt", "UTF-16"),
        (gzip.compress(b"words" * 99)[:-9], "a.gz", "cut short"),
        (gzip.compress(b"words")[:-8] + bytes(8), "a.gz", "damaged.*CRC"),
    ],
    ids=range(4),
)
def test_unreadable_files_are_named(saved, content, name, message):
    with pytest.raises(RecordError, match=f"{name}.*{message}"):
        ids_of(saved(content, name))


def test_several_files_are_not_read_in_part(saved):
    folder = saved("a").parent
    saved("b", "b.txt")
    for path in (folder, folder / "*.txt"):
        with pytest.raises(FileNotFoundError, match="not one text file.*guideloom build"):
            TextFileTokenDataset(path, 8)


def test_a_missing_file_is_reported_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="lost"):
        build_dataloader(DataConfig(text_path=tmp_path / "lost"))


@pytest.fixture(scope="module")
def hard_text():
    rng = random.Random(0)
    prose = "".join(path.read_text() for path in sorted(ROOT.glob("guideloom/_engine/*.py")))
    digits, chinese = "".join(rng.choices("0123456789", k=70_001)), "".join(rng.choices("織機の糸は長い。", k=70_000))
    return prose + " " * 70_001 + digits + prose + "<|endoftext|>" + "ab" * 35_001 + "\n" * 3001 + chinese + prose


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_pieces_give_the_ids_of_the_whole_file(saved, hard_text, name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    whole = tokenizer.encode(hard_text, verbose=False)
    assert ids_of(saved(hard_text), tokenizer) == whole
    if "gpt2" in name:
        tokenizer.backend_tokenizer.enable_truncation(50)
        assert ids_of(saved(hard_text), tokenizer.backend_tokenizer) == whole


class Words:
    """Knows whole words only, marks both ends, and lets each word depend on the one before."""

    longest = 0

    def encode(self, text):
        self.longest = max(self.longest, len(text))
        ids = [["warp", "weft", "heddle"].index(word) for word in text.split()]
        return [20, *(3 * before + n for before, n in zip([0, *ids], ids, strict=False)), 21]

    def __call__(self, text):
        raise AssertionError("encode comes first")


@pytest.fixture
def words(saved):
    return saved(" ".join(random.Random(1).choices(["warp", "weft", "heddle"], k=50_000)))


def test_a_custom_tokenizer_never_sees_the_whole_file(words):
    tokenizer = Words()
    assert ids_of(words, tokenizer) == ids_of(words, lambda text: Words().encode(text))
    assert ids_of(words, tokenizer, 30_000) == Words().encode(words.read_text())
    assert tokenizer.longest < 70_000


@pytest.mark.slow
def test_resuming_at_every_step_on_another_world_size(words):
    def loader(batch_size, **ranks):
        config = DataConfig(text_path=words, block_size=997, micro_batch_size=batch_size, drop_last=False)
        return build_dataloader(config, tokenizer=Words(), **ranks)

    expected = [batch["labels"][0].tolist() for batch in loader(1)]
    saver = loader(1, rank=1, world_size=2)
    for step, _ in enumerate(islice(saver, len(expected) // 2 - 1), 1):
        restorer = loader(1)
        restorer.load_state_dict(saver.state_dict())
        assert [batch["labels"][0].tolist() for batch in restorer] == expected[2 * step :]
    assert saver.state_dict()["text_offset"] > 200_000


def test_a_stored_state_stays_valid(saved):
    loader = build_dataloader(DataConfig(text_path=saved("0123456789 " * 9000), block_size=4))
    loader.load_state_dict(
        {
            "version": 1,
            "epoch": 0,
            "text_offset": 30722,
            "token_offset": 9278,
            "text_bytes": 99000,
            "text_fingerprint": "8777e248a4fd3016",
            "tokenizer_fingerprint": "2c66670c35cf49d0",
            "block_size": 4,
        }
    )
    assert next(iter(loader))["input_ids"].tolist() == [[52, 53, 54, 55]]


def test_another_file_tokenizer_or_block_size_is_noticed(saved):
    def loader(text="warp weft", block_size=2, tokenizer=None):
        return build_dataloader(DataConfig(text_path=saved(text), block_size=block_size), tokenizer=tokenizer)

    state = loader().state_dict()
    for name, change in {"text": "weft warp", "block_size": 3, "tokenizer": Words()}.items():
        with pytest.raises(CheckpointError, match=name):
            loader(**{name: change}).load_state_dict(state)


def test_torchs_own_workers_each_take_a_share(saved):
    dataset = TextFileTokenDataset(saved("abcdefgh"), 1)
    assert [int(sample["input_ids"]) for sample in DataLoader(dataset, num_workers=2)] == list(b"abcdefg")
