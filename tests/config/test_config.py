import json
import pickle
from dataclasses import asdict

import pytest

from guideloom import DataConfig
from guideloom.config import ConfigError


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return DataConfig.from_yaml(tmp_path / "run.yaml")

    return read


def test_defaults(read):
    assert {key: value for key, value in asdict(DataConfig()).items() if value is not None} == {
        **{"synthetic": True, "num_tokens": 100_000, "micro_batch_size": 1, "target_batch_size": 1, "num_workers": 0},
        **{"shuffle": False, "trust_dataset": False},
    }
    assert read("data:") == DataConfig() == pickle.loads(pickle.dumps(DataConfig()))
    assert DataConfig(micro_batch_size=3, target_batch_size=12).accumulation_steps == 4
    assert DataConfig(micro_batch_size=3).accumulation_steps == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(read, encoding):
    text = """
        base: &base {shuffle: yes, num_tokens: 5}
        optimizer: !schedule {lr: 3e-4}
        data:  # Ours.
          <<: *base
          text_path: C:\\récits\\a.txt
          num_tokens: 2e3
    """.replace("\n", "\r\n")
    assert read(text.encode(encoding)) == DataConfig(text_path="C:\\récits\\a.txt", shuffle=True, num_tokens=2000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_with_tabs(read, encoding):
    settings = {"text_path": "a\tb\xa0.txt", "seed": 3}
    assert read(json.dumps({"data": settings}, indent="\t").encode(encoding)) == DataConfig(**settings)


def test_the_model_and_run_sections_fill_in_but_never_override(read):
    rest = "\nmodel: {vocab_size: 900, max_seq_len: 64, layers: 2}\nrun: {seed: 5}"
    assert read("data: {}" + rest) == DataConfig(vocab_size=900, block_size=64, seed=5)
    own = {"vocab_size": 300, "block_size": 8, "seed": 0}
    assert read(f"data: {own}{rest}") == DataConfig(**own)
    with pytest.raises(ConfigError, match=r"block_size.*max_seq_len"):
        read("data: {block_size: 65}" + rest)
    with pytest.raises(ConfigError, match=r"data.vocab_size.*model.vocab_size"):
        read("data: {vocab_size: 901}" + rest)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [("blok_size", "block_size"), ("Num-Workers", "num_workers"), ("seq_len", "block_size"), ("shard", "shards")],
)
def test_a_wrong_key_suggests_the_right_one(read, wrong, right):
    for make in (lambda: read(f"data: {{{wrong}: 1}}"), lambda: DataConfig(**{wrong: 1})):
        with pytest.raises(ConfigError, match=f"'{wrong}'. Did you mean '{right}'"):
            make()


@pytest.mark.parametrize(
    "settings",
    [
        *({name: 0} for name in ("num_tokens", "block_size", "vocab_size", "micro_batch_size", "prefetch_factor")),
        *({"micro_batch_size": 4, "target_batch_size": target} for target in (0, 2, 6)),
        *({"shards": bad} for bad in ({}, ["a"], {"a": -1}, {"a": float("nan")}, {"a": "2"}, {3: 1})),
        *({"num_workers": -1}, {"block_size": 2.5}, {"seed": True}, {"text_path": 7}, {"qqq": 1}),
        *({"trust_dataset": "false"}, {"pin_memory": 1}, {"text_path": "a", "shards": "b"}),
    ],
)
def test_impossible_values_are_named(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        DataConfig.from_dict(settings)


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no `data:` section"),
        ("dataa: {}", "no `data:` section.*dataa"),
        ("data: [1]", "must be a mapping"),
        ("data:\n\tseed: 1", "Line 2, column 1"),
        ("data:\n  seed:\xa01\n  shuffle: no", "no-break spaces"),
        ("run:\n  seed:\xa01\ndata:", "Line 2 has no-break spaces"),
        ("data:\n\xa0\xa0text_path: a.txt", "Line 2 has no-break spaces"),
        ("data:\ntext_path: a.txt", "text_path stands beside it. Indent"),
        ("data:\n  seed: 1\n  seed: 2", "Line 3 repeats the key 'seed'"),
        (b"data: {text_path: caf\xe9}", "UTF-8"),
        ("data: {seed: !!python/object/apply:builtins.len [[1]]}", "seed must be a single value"),
        ("data: " + "[" * 5000, "nested more than 64"),
        ("#" * 2**21, "too much"),
        (ALIASES + "data: {seed: *a60}", "aliases repeat more than 200,000"),
        ("data: {seed: 0500}", "seed must be an integer"),
    ],
    ids=range(15),
)
def test_bad_files_are_refused_by_name(read, content, message):
    with pytest.raises(ConfigError, match=rf"run\.yaml: .*{message}"):
        read(content)


@pytest.mark.parametrize("url", ["https://ann:hush-hush@example.org/a", "s3://bucket/a?token=hush-hush"])
def test_a_config_never_shows_the_secret_of_a_url(read, url):
    for settings in ({"text_path": url}, {"dataset": url}, {"recipe": url}, {"shards": url}, {"shards": {url: 1}}):
        config = DataConfig(**settings)
        assert "hush" not in f"{config} {config!r}" and url.partition("?")[0][-5:] in repr(config)
    for mistake in ({"shards": {url: -1}}, {"shards": [url]}, {url: 1}, {"seed": url}, {"shuffle": url}, url):
        with pytest.raises(ConfigError) as caught:
            DataConfig.from_dict(mistake)
        assert "hush" not in str(caught.value)
    with pytest.raises(ConfigError, match="is a URL") as caught:
        DataConfig.from_yaml(url)
    assert "hush" not in str(caught.value)
    with pytest.raises(ConfigError, match="Line 4") as caught:
        read(f"data:\n  shards:\n    {url}: 1\n    {url}: 2")
    assert "hush" not in str(caught.value)
